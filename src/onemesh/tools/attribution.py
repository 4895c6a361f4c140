"""A rehearsal's limits, and who is to blame: the user, a package, or we. Imports no torch."""

import functools
import os
import sysconfig

from onemesh._util.callsite import is_library

MAX_GPUS = 64
LIMIT_HINT = "this is a limit of the rehearsal, not a fault of the script; turn that part off to see the rest"
_SCRIPTS = sysconfig.get_path("scripts") + os.sep


@functools.cache
def ownership(filename: str) -> int:
    """2 for the user's own files, 1 for other packages', 0 for torch's, Python's and ours."""
    if is_library(filename) or filename.startswith(_SCRIPTS):
        return 0
    is_foreign = filename == "<string>" or filename.endswith((".pyx", ".pxi"))  # Cython's have no folder
    return 1 if f"-packages{os.sep}" in filename or is_foreign else 2
