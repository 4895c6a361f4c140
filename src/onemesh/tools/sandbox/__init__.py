"""Run a script so that it finds what it wrote, while the user's files, buckets and trackers stay the same.

`redirection.py` and `fsspec_view.py` send its calls to the copy-on-write view of `overlay.py`.
`services.py` keeps it from trackers and stores, and `landlock.py` has the kernel stop all that passes them.
Importing this imports no torch.
"""

from onemesh.tools.sandbox.process import current, join, python_path

__all__ = ["current", "join", "python_path"]
