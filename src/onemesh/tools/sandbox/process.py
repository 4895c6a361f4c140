"""The sandbox from inside: what a rank, and each Python process that it starts, does first."""

import json
import os
import sys
import tempfile
from importlib import import_module
from typing import Any

from onemesh._util.import_hook import when_imported
from onemesh.tools.sandbox import landlock, redirection, services
from onemesh.tools.sandbox.interception import Call, in_one_pass, intercept
from onemesh.tools.sandbox.overlay import Overlay
from onemesh.tools.sandbox.permits import Permits, is_under
from onemesh.tools.sandbox.stops import JOURNAL, error_lines

# In the scratch folder: the permits, and a link to the folder of the run that is going on.
PERMITS, RUN = "permits.json", "run"
_VARIABLE = "ONEMESH_SANDBOX"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
# Compilers and other compiled code fill these.
_OWN_CACHES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "PYTORCH_KERNEL_CACHE_PATH"),
    *("CUDA_CACHE_PATH", "HF_XET_CACHE"),
)

_entered: list[Overlay] = []


def current() -> Overlay:
    """The overlay through which this process sees the files."""
    return _entered[-1]


def enter(scratch: str) -> None:
    """Put this process in the sandbox, for good, with all that it starts."""
    permits = _read(scratch)
    for name in _OWN_CACHES:
        if not (os.environ.get(name) and is_under(os.path.realpath(os.environ[name]), permits.folders)):
            os.environ[name] = f"{scratch}/{name.lower()}"
            os.makedirs(os.environ[name], exist_ok=True)
    os.environ[_VARIABLE], os.environ["PYTHONPATH"] = scratch, python_path()
    os.environ["TMPDIR"] = tempfile.tempdir = f"{scratch}/{RUN}/tmp"  # short, for the paths of sockets
    os.environ["LANGUAGE"] = "C"  # so that `error_lines` can read other programs' errors
    landlock.restrict([scratch, *permits.folders, *permits.caches])
    _redirect(permits)


def python_path() -> str:
    """A value for PYTHONPATH with which a new interpreter runs `startup/sitecustomize.py`."""
    paths = [_STARTUP, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return os.pathsep.join(dict.fromkeys(paths))


def join() -> None:
    """Give a new interpreter the view of the process that started it. Landlock it has inherited."""
    if (scratch := os.environ.get(_VARIABLE)) and os.path.isdir(scratch):
        _redirect(_read(scratch))


def _read(scratch: str) -> Permits:
    with open(f"{scratch}/{PERMITS}", encoding="utf-8") as file:
        return Permits(**json.load(file))


def _redirect(permits: Permits) -> None:
    overlay = Overlay(os.path.realpath(f"{permits.scratch}/{RUN}"), permits)
    _entered.append(overlay)
    sys.dont_write_bytecode = True
    with in_one_pass():
        redirection.install(overlay)
        services.install(permits, overlay.upper.folder)
        intercept({"subprocess:Popen.communicate(self)": _note_errors})
        when_imported("fsspec", lambda _: import_module(f"{__package__}.fsspec_view").install(overlay))


def _note_errors(call: Call) -> Any:
    """Record the errors of a program whose output the script captures, since the launcher never sees it."""
    outputs = call.run()
    if call.get("self").returncode and (said := outputs[1] or outputs[0]):
        with open(f"{current().upper.folder}/{JOURNAL}", "a", encoding="utf-8", errors="replace") as journal:
            journal.writelines(f"{line}\n" for line in error_lines(os.fsdecode(said[-4096:])))
    return outputs
