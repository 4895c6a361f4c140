"""Tell from the stack whether all ranks make a call, as they do the script's own, or only some of them."""

import contextlib
import enum
import gc
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from onemesh._torch.patches import Patches
from onemesh._util import callsite
from onemesh.job.launcher import Script
from onemesh.step.current import step
from onemesh.tools.sandbox import file_functions, interception
from onemesh.tools.sandbox.interception import Handler, Handlers


class Scope(enum.Enum):
    """Where a call comes from, and so what the other ranks do meanwhile."""

    SCRIPT = "the script's main thread: all ranks make the call, in one order"
    THREAD = "another thread: all ranks make the call, at no known time"
    BACKGROUND = "a log's writer, a finalizer or an exit handler: only rank 0's changes count, and none waits"
    LOCAL = "an import, a compiler, a loader or a forked process: each rank acts for itself"


class _Code(enum.Enum):
    """Whose code a frame runs. LOCAL and BACKGROUND give a call that scope; a WRAPPER does not count."""

    USER, LIBRARY, TORCH, PYTHON, ONEMESH, LOCAL, BACKGROUND, WRAPPER = range(8)


# What these do depends on their caches, on the machine or on chance. They count where they, and not the
# user's code that they call, make a call.
_LOCAL = (
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport", "importlib_metadata"),
    *("pkgutil", "pkg_resources", "sysconfig", "platform", "ctypes", "zoneinfo", "mimetypes", "ssl"),
    *("linecache", "inspect", "traceback", "warnings", "bdb", "pdb", "psutil", "matplotlib.font_manager"),
    *("multiprocessing", "multiprocess", "concurrent.futures.process", "torch.multiprocessing"),
    *("torch.utils.data", "torch.cuda", "torch._dynamo", "torch._inductor", "torch._functorch"),
    *("torch.utils.cpp_extension", "triton", "numba", "wandb", "comet_ml", "neptune", "neptune_scale"),
    "transformers.dynamic_module_utils",  # it imports what it has copied
)
_BACKGROUND = (
    *("tensorboard", "tensorboardX.event_file_writer", "tensorboardX.record_writer"),
    "logging.handlers",
)
_WRAPPERS = (
    *(__package__, interception.__name__, file_functions.__name__),
    *("onemesh._torch.compiler", "torch._dynamo.eval_frame", "torch._compile"),
)
_codes: dict[str, _Code] = {}  # by file


class _State:
    fixed: Scope | None = Scope.LOCAL  # the scope of all calls before and after the script, and in a fork
    forked = False  # this process is a fork of the rank, such as a loader's worker
    ending = False  # exit handlers are running
    collector = 0  # the thread in which the garbage collector runs
    own_rows = False  # a loader is reading rows that the other ranks do not read


class _Thread(threading.local):
    local = False


state, thread = _State(), _Thread()


def install(patches: Patches) -> None:
    """Follow forks and the garbage collector, until `patches` are closed."""

    def first(phase: str, _: Any) -> None:
        if phase == "start":  # others' callbacks must run between ours
            state.collector = threading.get_ident()
            gc.callbacks[:] = [*(one for one in gc.callbacks if one is not last), last]

    def last(phase: str, _: Any) -> None:
        if phase == "stop":
            state.collector = 0

    def forked() -> None:
        state.fixed, state.forked = Scope.LOCAL, True

    state.fixed, state.forked = None, False
    gc.callbacks.insert(0, first)
    os.register_at_fork(after_in_child=forked)
    patches.callback(setattr, state, "fixed", Scope.LOCAL)


def is_off() -> bool:
    """Whether `spread` has stepped aside, as it does for a script with its own `om.Run`."""
    return state.fixed is Scope.LOCAL and not state.forked


def intercept(handlers: Handlers) -> None:
    """`interception.intercept`, except for the calls under `local()` or while `is_off()`."""

    def guarded(handler: Handler) -> Handler:
        return lambda call: call.run() if thread.local or is_off() else handler(call)

    interception.intercept({signatures: guarded(handler) for signatures, handler in handlers.items()})


def script_only(handler: Handler) -> Handler:
    """Have a handler take only the calls of `Scope.SCRIPT`."""
    return lambda call: handler(call) if scope() is Scope.SCRIPT else call.run()


@contextlib.contextmanager
def local(on: bool = True) -> Iterator[None]:
    """A block in which this thread's calls have `Scope.LOCAL`."""
    before, thread.local = thread.local, on
    try:
        yield
    finally:
        thread.local = before


def as_the_script(function: Any, *args: Any) -> Any:
    """Call a function with `Scope.SCRIPT`, whatever code it has interrupted."""
    with local(False):
        return function(*args)


def scope() -> Scope:
    """The scope of the call that has been intercepted."""
    if thread.local or state.fixed is Scope.LOCAL:
        return Scope.LOCAL
    is_main, is_direct = threading.current_thread() is threading.main_thread(), True
    for _, code in _frames():
        if code is _Code.USER:
            break
        if code is _Code.LOCAL or (code is _Code.ONEMESH and is_direct):
            return Scope.LOCAL
        if code is _Code.BACKGROUND:
            return Scope.BACKGROUND
        is_direct = is_direct and code is _Code.PYTHON
    else:
        if state.ending and is_main:  # a library's exit handler, which may be rank 0's alone
            return Scope.BACKGROUND
    if state.fixed or state.collector == threading.get_ident():
        return Scope.BACKGROUND
    return Scope.THREAD if not is_main else Scope.LOCAL if is_loading() else Scope.SCRIPT


def is_internal() -> bool:
    """Whether Python, torch or onemesh make the call for themselves, as they read clocks and pids."""
    frame, code = next(_frames(), (None, _Code.PYTHON))
    return code not in (_Code.USER, _Code.LIBRARY) and not (frame and frame.f_globals["__name__"] == "timeit")


def is_user() -> bool:
    """Whether the user's own code makes the call."""
    return next(_frames(), (None, None))[1] is _Code.USER


def is_loading() -> bool:
    """Whether a data loader or a forked process is at work."""
    return state.forked or bool(step.active and step.active.current.reading)


def reads_samples() -> bool:
    """Whether the call comes from a data set's `__getitem__` or `__getitems__`, under a loader."""
    return is_loading() and any(name.startswith("__getitem") for name, _ in call_site())


def reads_own_samples() -> bool:
    """`reads_samples`, for samples that no other rank reads."""
    return state.own_rows and reads_samples()


def call_site() -> tuple[tuple[str, int], ...]:
    """The functions and lines that led to this call, without those that may differ among the ranks."""
    shown = (_Code.USER, _Code.LIBRARY)
    return tuple([(frame.f_code.co_name, frame.f_lineno) for frame, code in _frames() if code in shown])


_OUTERMOST = {Script.run.__code__, as_the_script.__code__}


def _frames() -> Iterator[tuple[FrameType, _Code]]:
    """The frames from the intercepted call out to the script's start."""
    for frame in callsite.frames():
        code = _codes.get(frame.f_code.co_filename) or _classify(frame)
        if code in (_Code.WRAPPER, _Code.ONEMESH) and frame.f_code in _OUTERMOST:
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
        _Code.LOCAL: _LOCAL,
        _Code.BACKGROUND: _BACKGROUND,
        _Code.LIBRARY: ("torch.utils.tensorboard",),  # it names a folder by the time
        _Code.TORCH: ("torch",),
    }
    owner = callsite.owner(filename)
    if filename.startswith("<") and not filename.startswith("<frozen"):  # generated code, of any module
        code = _Code.LIBRARY if filename == "<string>" else _Code.TORCH
    elif owner is callsite.Owner.USER:
        code = _Code.TORCH if module.startswith("torch.") else _Code.USER  # the compiler writes files
    else:
        found = (code for code, names in packages.items() if module.startswith(tuple(f"{n}." for n in names)))
        code = next(found, _Code.LIBRARY if owner is callsite.Owner.PACKAGE else _Code.PYTHON)
    return _codes.setdefault(filename, code)
