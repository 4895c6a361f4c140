"""Who makes a call: the script, whose path all ranks take, or code that runs on some ranks only."""

import contextlib
import enum
import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from onemesh._torch.patches import Patches
from onemesh._util import callsite
from onemesh.job.launcher import Script
from onemesh.step.current import step
from onemesh.tools.sandbox import interception
from onemesh.tools.sandbox.interception import Handler


class Scope(enum.Enum):
    SCRIPT = "the script's main thread: all ranks make the call, in one order"
    THREAD = "another thread: all ranks make the call, at no known time"
    ASIDE = "a log's writer, a finalizer or an exit handler: only rank 0's changes count, and none waits"
    OWN = "an import, a compiler, a loader or a forked process: each rank acts for itself"


class _Code(enum.Enum):
    USER, LIBRARY, TORCH, PYTHON, ONEMESH, OWN, ASIDE, WRAPPER = range(8)


# What these do depends on their caches, on the machine or on chance. They count where they, and not the
# user's code that they call, make a call.
_OWN = (
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport", "importlib_metadata"),
    *("pkgutil", "pkg_resources", "sysconfig", "platform", "ctypes", "zoneinfo", "mimetypes", "ssl"),
    *("linecache", "inspect", "traceback", "warnings", "bdb", "pdb", "psutil", "matplotlib.font_manager"),
    *("multiprocessing", "multiprocess", "concurrent.futures.process", "torch.multiprocessing"),
    *("torch.utils.data", "torch.cuda", "torch._dynamo", "torch._inductor", "torch._functorch"),
    *("torch.utils.cpp_extension", "triton", "numba", "wandb", "comet_ml", "neptune", "neptune_scale"),
    "transformers.dynamic_module_utils",  # it imports what it has copied
)
_ASIDE = ("tensorboard", "tensorboardX.event_file_writer", "tensorboardX.record_writer", "logging.handlers")
_WRAPPERS = (
    *(__package__, "onemesh.tools.sandbox.interception", "onemesh._torch.compiler"),
    *("torch._dynamo.eval_frame", "torch._compile"),
)
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_codes: dict[str, _Code] = {}
_bottoms = {Script.run.__code__}


class _State:
    """`fixed` is the scope of all calls: in a forked process, and before and after the script."""

    fixed: Scope | None = Scope.OWN
    forked = ending = False
    collector = 0  # the thread in which the garbage collector runs


class _Thread(threading.local):
    own = False


state, thread = _State(), _Thread()


def begin(undo: Patches) -> None:
    def first(phase: str, _: Any) -> None:
        if phase == "start":  # others' callbacks must run between ours
            state.collector = threading.get_ident()
            gc.callbacks[:] = [*(one for one in gc.callbacks if one is not last), last]

    def last(phase: str, _: Any) -> None:
        if phase == "stop":
            state.collector = 0

    def forked() -> None:
        state.fixed, state.forked = Scope.OWN, True

    state.fixed, state.forked = None, False
    gc.callbacks.insert(0, first)
    os.register_at_fork(after_in_child=forked)
    undo.callback(setattr, state, "fixed", Scope.OWN)


def unless_own(handler: Handler) -> Handler:
    """A handler that lets our own calls pass, and all once `undo` is closed."""
    return lambda call: (
        call.run() if thread.own or (state.fixed is Scope.OWN and not state.forked) else handler(call)
    )


def intercept(handlers: Mapping[str, Handler]) -> None:
    interception.intercept({signature: unless_own(handler) for signature, handler in handlers.items()})


@contextlib.contextmanager
def own(on: bool = True) -> Iterator[None]:
    """A block in which this thread acts for its rank alone."""
    before, thread.own = thread.own, on
    try:
        yield
    finally:
        thread.own = before


def as_the_script(function: Any, *args: Any) -> Any:
    """Call a function as if the script had done so itself, whatever it has interrupted."""
    with own(False):
        return function(*args)


_bottoms.add(as_the_script.__code__)


def scope() -> Scope:
    """That of the call that has been intercepted."""
    if thread.own or state.fixed is Scope.OWN:
        return Scope.OWN
    is_main, inner = threading.current_thread() is threading.main_thread(), True
    for _, code in _frames():
        if code is _Code.USER:
            break
        if code is _Code.OWN or (code is _Code.ONEMESH and inner):
            return Scope.OWN
        if code is _Code.ASIDE:
            return Scope.ASIDE
        inner = inner and code is _Code.PYTHON
    else:
        if state.ending and is_main:  # a library's exit handler, which may be rank 0's alone
            return Scope.ASIDE
    if state.fixed or state.collector == threading.get_ident():
        return Scope.ASIDE
    return Scope.THREAD if not is_main else Scope.OWN if is_loading() else Scope.SCRIPT


def is_inner() -> bool:
    """Whether Python, torch or the like make the call for their own ends, as they read clocks and pids."""
    frame, code = next(_frames(), (None, _Code.PYTHON))
    return code not in (_Code.USER, _Code.LIBRARY) and not (frame and frame.f_globals["__name__"] == "timeit")


def is_user() -> bool:
    """Whether the user's own code makes the call."""
    return next(_frames(), (None, None))[1] is _Code.USER


def is_loading() -> bool:
    """Whether a data loader or a forked process is at work."""
    return state.forked or bool(step.active and step.active.current.reading)


def reads_rows() -> bool:
    """Whether a data set reads samples that no other rank reads."""
    return is_loading() and any(name.startswith("__getitem") for name, _ in site())


def site() -> tuple[tuple[str, int], ...]:
    """The functions and lines that led to this call, without those that may differ among the ranks."""
    shown = (_Code.USER, _Code.LIBRARY)
    return tuple([(frame.f_code.co_name, frame.f_lineno) for frame, code in _frames() if code in shown])


def _frames() -> Iterator[tuple[FrameType, _Code]]:
    for frame in callsite.frames():
        code = _codes.get(frame.f_code.co_filename) or _classify(frame)
        if code in (_Code.WRAPPER, _Code.ONEMESH) and frame.f_code in _bottoms:
            return
        if code is not _Code.WRAPPER:
            yield frame, code


def _classify(frame: FrameType) -> _Code:
    filename, module = frame.f_code.co_filename, f"{frame.f_globals.get('__name__')}."
    main = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    packages = {
        _Code.WRAPPER: _WRAPPERS,
        _Code.ONEMESH: ("onemesh",),  # it is the main package under `python -m onemesh`
        _Code.USER: ("__main__", main.partition(".")[0]),
        _Code.OWN: _OWN,
        _Code.ASIDE: _ASIDE,
        _Code.LIBRARY: ("torch.utils.tensorboard",),  # it names a folder by the time
        _Code.TORCH: ("torch",),
    }
    if filename.startswith("<") and not filename.startswith("<frozen"):  # generated code, of any module
        code = _Code.LIBRARY if filename == "<string>" else _Code.TORCH
    elif f"-packages{os.sep}" in filename or filename.startswith((_STDLIB, "<")) or "onemesh." in module:
        other = _Code.LIBRARY if f"-packages{os.sep}" in filename else _Code.PYTHON
        found = (code for code, names in packages.items() if module.startswith(tuple(f"{n}." for n in names)))
        code = next(found, other)
    else:
        code = _Code.TORCH if module.startswith("torch.") else _Code.USER
    return _codes.setdefault(filename, code)
