"""What runs in a rank's process, from the fork to the exit.

A forked rank must start and end as a new interpreter would. Python has no public way to that, so this file
uses the private names that `multiprocessing` uses for its own children.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import io
import os
import signal
import socket
import sys
import threading
import weakref
from typing import NamedTuple, NoReturn

import cloudpickle

from onemesh._util.import_hook import when_imported
from onemesh.errors import InvalidArgumentError, set_rank
from onemesh.job.environment import identity
from onemesh.job.launcher.options import Work
from onemesh.job.launcher.relay import flush_streams
from onemesh.job.monitor.failure import from_exception
from onemesh.job.monitor.heartbeat import Heartbeat
from onemesh.job.monitor.status import encode

DUMP_SIGNAL = signal.SIGRTMIN + 9  # makes a rank write its stacks, even from C code that holds the GIL


class Files(NamedTuple):
    """The descriptors that a rank shares with its launcher.

    Attributes:
        link: A socket that carries its statuses.
        dump: A file for faulthandler's stacks.
        result: A file for the pickle of its result or exception.
    """

    stdout: int
    stderr: int
    link: int
    dump: int
    result: int


def run_rank(work: Work, files: Files) -> NoReturn:
    """Become a rank. This process was just forked, and must never return into its parent's code."""
    code = 1
    try:
        _reset_process(work, files)
        code = _enter_rank(work, files)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        flush_streams()
        os._exit(code)


def _enter_rank(work: Work, files: Files) -> int:
    """Do the work under a heartbeat, and return the exit status. Reports show the frames below this one."""
    me, pid = identity(), os.getpid()
    link = socket.socket(fileno=files.link)
    heartbeat = Heartbeat(
        me, lambda status: link.sendall(f"{encode(status)}\n".encode(), socket.MSG_NOSIGNAL)
    )
    set_rank(me.rank)
    heartbeat.store_at = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    when_imported("torch", functools.partial(_patch_torch, *heartbeat.store_at, me.size))
    where, failure, raised = "", None, None
    try:
        context = work.prepare() if work.prepare else None
        with contextlib.ExitStack() as stack:
            if hasattr(context, "__enter__"):
                stack.enter_context(context)  # type: ignore[arg-type]
                stack.push(functools.partial(_end_script, pid))
            value = work.main()
        if not work.is_script:
            _hand_back(value, files.result)
    except BaseException as error:
        if os.getpid() != pid:  # the script has forked, and this is its child
            if isinstance(error, SystemExit) and not isinstance(error.code, str):
                return error.code or 0
            raise
        if isinstance(error, SystemExit) and not error.code:
            where = from_exception(error).where
        else:
            failure, raised = from_exception(error), error
            if not work.is_script:
                with contextlib.suppress(Exception):
                    _hand_back(error, files.result)
    if os.getpid() != pid:
        return 0
    if failure:
        flush_streams()
        heartbeat.fail(failure, raised)
        raised = None  # its frames would keep the script's files from being closed
        # While this rank lives, its peers lose no connection, and can run into errors of their own.
        with contextlib.suppress(OSError, KeyboardInterrupt):
            while not failure.interrupted and link.recv(1):
                pass
    with contextlib.suppress(KeyboardInterrupt):
        _finalize(work.is_script)
    heartbeat.end(where)
    return failure.code if failure else 0


def _patch_torch(host: str, port: int, size: int, torch: object) -> None:
    from onemesh._torch.process_groups import patch_for_launcher

    patch_for_launcher(host, port, size)


def _end_script(pid: int, kind: object, error: BaseException | None, trace: object) -> None:
    """Run a script's threads and exit handlers to their end while the context of `prepare` is still open."""
    if os.getpid() == pid and (error is None or (isinstance(error, SystemExit) and not error.code)):
        _run_exit_handlers()


def _run_exit_handlers() -> None:
    """A rank ends by `os._exit`, which awaits no thread and runs no handler."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def _hand_back(value: object, descriptor: int) -> None:
    try:
        data = cloudpickle.dumps(value)
    except Exception as error:
        raise InvalidArgumentError(
            f"a rank's result must be something that pickle can store, but: {error}",
            hint="return tensors, numbers and containers of them, such as a model's `state_dict()`",
        ) from None
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)


def _reset_process(work: Work, files: Files) -> None:
    """Replace the parent's signal handlers, streams, exit handlers and random state."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if not work.is_script or os.environ["RANK"] != "0":
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for source, target in ((files.stdout, 1), (files.stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    for descriptor in (files.link, files.dump, files.result):
        os.set_inheritable(descriptor, False)
    _parents_streams.extend([sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    with contextlib.suppress(OSError):  # a job may have no standard input
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream = open(descriptor, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.excepthook = sys.__excepthook__
    faulthandler.enable(files.dump)
    faulthandler.register(DUMP_SIGNAL, files.dump)
    _forget_exit_handlers()
    if torch := sys.modules.get("torch"):
        from onemesh._torch.autograd import ready_engine

        ready_engine()
        torch.default_generator.seed()
        # torch read the variable when the parent imported it. The call also rebuilds the thread pool that the
        # fork has lost, which two threads would otherwise race to do.
        threads = os.environ.get("OMP_NUM_THREADS", "")
        torch.set_num_threads((int(threads) if threads.isdecimal() else 0) or torch.get_num_threads())
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


_parents_streams: list[object] = []  # kept, since closing one would close our descriptor


def _forget_exit_handlers() -> None:
    """The parent's handlers would delete its temporary files, and end its child processes."""
    atexit._clear()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    if logging := sys.modules.get("logging"):
        atexit.register(logging.shutdown)
    if util := sys.modules.get("multiprocessing.util"):
        process = sys.modules["multiprocessing.process"]
        process._children.clear()
        process.current_process()._config.pop("daemon", None)
        process.current_process()._config.pop("tempdir", None)
        atexit.register(util._exit_function)


def _finalize(is_script: bool) -> None:
    """Do what a script may count on at an interpreter's exit: run handlers and `__del__`, and flush files.

    A real exit would also tear down the parent's objects, and take longer than all the rest of a short job.
    """
    _run_exit_handlers()
    if not is_script:
        return
    threading.excepthook = lambda arguments: None  # daemon threads may trip over what goes now
    main = vars(sys.modules["__main__"])
    # Modules, classes and functions go last, so that a `__del__` still finds them.
    for name, value in reversed(list(main.items())):
        if not name.startswith("__") and not callable(value) and not isinstance(value, type(sys)):
            main[name] = None
    value = None
    gc.collect()
    # All that the parent made is frozen, so these are the script's files. Wrappers must go first.
    streams = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase)]
    depth: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
    for stream in sorted(streams, key=lambda stream: depth.get(type(stream), 1)):
        with contextlib.suppress(Exception):
            if stream.writable() and stream.fileno() > 2:
                stream.close()
