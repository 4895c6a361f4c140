"""The Python functions that reach files, and the means to take their calls. What then happens is not here.

Unlike `Patches`, an interception needs no torch, reaches names that were bound by `from os import ...`, and
is never undone: exit handlers and finalizers write files too.
"""

import contextlib
import ctypes
import enum
import functools
import gc
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onemesh.tools.imports import when_imported


class Effect(enum.Enum):
    """What a function does to the last parameter that `FUNCTIONS` names for it, or to the last two."""

    READ = "reads a file"
    STAT = "reads a file's mode, size and times"
    LIST = "lists a folder"
    ENTER = "makes a folder a working directory"
    LOCK = "locks an open file"
    OPEN = "reads or writes a file, as its other arguments say"
    WRITE = "replaces a file's content"
    UPDATE = "changes a file's length, mode, owner, times or attributes"
    CREATE = "makes a folder, a pipe or a symbolic link"
    REMOVE = "removes a file or an empty folder"
    RENAME = "renames a file or a folder"
    LINK = "makes a hard link"


# `open` is missing since `intercept_files` leads it through `os.open`. pathlib, shutil, tempfile, NumPy and
# the like call these. Of other libraries it has the functions that hand a path to compiled code.
FUNCTIONS = {
    Effect.READ: (
        *(
            f"os:{name}(path)"
            for name in ("access", "readlink", "getxattr", "listxattr", "statvfs", "pathconf")
        ),
        "torch:PyTorchFileReader.__init__(self, file)",
        "torch:jit.load(f)",
        "safetensors:safe_open(filename)",
        "tokenizers:Tokenizer.from_file(path)",
        "pyarrow.parquet:read_table(source)",
        "cv2:imread(filename)",
    ),
    Effect.STAT: ("os:stat(path)", "os:lstat(path)"),
    Effect.LIST: ("os:listdir(path)", "os:scandir(path)"),
    Effect.ENTER: (
        "os:chdir(path)",
        "subprocess:Popen.__init__(self, args, bufsize, executable, stdin, stdout, stderr, preexec_fn, "
        "close_fds, shell, cwd)",
    ),
    Effect.LOCK: ("fcntl:flock(fd)", "fcntl:lockf(fd)"),
    Effect.OPEN: (
        "os:open(path)",
        "sqlite3:connect(database)",
        "torch:from_file(filename)",
        "torch:UntypedStorage.from_file(filename)",
        "torch:distributed.FileStore.__init__(self, file_name)",
        "pyarrow:memory_map(path)",
        "pyarrow:OSFile(path)",  # under pandas' Parquet and Feather
    ),
    Effect.WRITE: (
        "torch:PyTorchFileWriter.__init__(self, file)",  # under torch.save, torch.export and torch.package
        "torch:ScriptModule.save(self, filename)",
        "torch:ScriptFunction.save(self, filename)",
        "torch:profiler.profile.export_chrome_trace(self, path)",
        "safetensors:serialize_file(tensor_dict, filename)",
        "tokenizers:Tokenizer.save(self, path)",
        "pyarrow.parquet:write_table(table, where)",
        "pyarrow.feather:write_feather(df, dest)",
        "pyarrow.csv:write_csv(data, output_file)",
        "cv2:imwrite(filename)",
        "huggingface_hub.file_download:xet_get(incomplete_path)",
    ),
    Effect.UPDATE: (
        *(f"os:{name}(path)" for name in ("chmod", "chown", "lchown", "utime", "truncate")),
        *("os:setxattr(path)", "os:removexattr(path)", "os:fchmod(fd)", "os:fchown(fd)"),
    ),
    Effect.CREATE: ("os:mkdir(path)", "os:mkfifo(path)", "os:mknod(path)", "os:symlink(src, dst)"),
    Effect.REMOVE: ("os:remove(path)", "os:unlink(path)", "os:rmdir(path)"),
    Effect.RENAME: ("os:rename(src, dst)", "os:replace(src, dst)"),
    Effect.LINK: ("os:link(src, dst)",),
}
OPEN = "io:open(file, mode, buffering, encoding, errors, newline, closefd, opener)"
_TOOLS = os.path.dirname(os.path.dirname(__file__))
# These keep functions of `os` in classes and in default arguments.
_EARLY_BINDERS = ("tempfile", "pathlib", "glob")


class Call:
    """A call that was taken.

    Attributes:
        name: The function, as in `os:rename`.
        parameters: Its first parameters.
    """

    def __init__(self, function: "_Intercepted", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name, self.parameters, self.original = function.name, function.parameters, function.original
        self.args, self.kwargs = args, kwargs

    def get(self, name: str, position: int | None = None) -> Any:
        """An argument, or None. One that is not among `parameters` may need its `position`."""
        position = self.parameters.index(name) if name in self.parameters else position
        return (
            self.args[position]
            if position is not None and position < len(self.args)
            else self.kwargs.get(name)
        )

    def run(self, **replaced: Any) -> Any:
        """Make the call, with some arguments replaced."""
        given = [replaced.pop(name, arg) for name, arg in zip(self.parameters, self.args, strict=False)]
        return self.original(*given, *self.args[len(given) :], **self.kwargs | replaced)


Handler = Callable[[Call], Any]


def open_flags(call: Call) -> int:
    """How a function of `Effect.OPEN` opens its file."""
    if call.name == "os:open":
        return int(call.get("flags", 1))
    if call.name.startswith("pyarrow:"):
        writes = call.get("mode", 1) not in (None, "r", "rb")
    else:
        writes = "FileStore" in call.name or call.get("shared", 1)
    return os.O_RDWR | os.O_CREAT if writes else os.O_RDONLY


class _Thread(threading.local):
    lifted = False


_thread = _Thread()


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """A block in which this thread's calls on files are not taken."""
    before, _thread.lifted = _thread.lifted, True
    try:
        yield
    finally:
        _thread.lifted = before


def intercept_files(handle: Callable[[Effect, Call], Any], getcwd: Handler) -> None:
    """Give `handle` each call of `FUNCTIONS`, but not those that it makes itself."""

    def outermost(effect: Effect, call: Call) -> Any:
        with lifted():
            return handle(effect, call)

    handlers: dict[str, Handler] = {
        signature: functools.partial(outermost, effect)
        for effect, signatures in FUNCTIONS.items()
        for signature in signatures
    }
    intercept(handlers | {OPEN: _open, "os:getcwd()": getcwd, "os:getcwdb()": getcwd})


def intercept(handlers: Mapping[str, Handler]) -> None:
    """Hand over the calls of each `module:name(first, parameters)`, once that module is imported.

    A function that the installed version lacks is passed over.
    """
    _hide_from_compiler()
    modules: dict[str, dict[str, Handler]] = {}
    for signature, handler in handlers.items():
        modules.setdefault(signature.partition(":")[0], {})[signature] = handler
    present = [name for name in modules if sys.modules.get(name) is not None]
    _replace({signature: handler for name in present for signature, handler in modules[name].items()})
    for name in modules.keys() - present:
        when_imported(name, lambda _, wanted=modules[name]: _replace(wanted))  # type: ignore[misc]


def intercept_method(kind: type, signature: str, handler: Handler) -> None:
    """`intercept` for a compiled class, which refuses `setattr`. A class method begins with `cls`."""
    name = signature.partition("(")[0].rpartition(".")[2]
    taken = _Intercepted(signature, vars(kind)[name], handler)
    gc.get_referents(vars(kind))[0][name] = classmethod(taken) if "(cls" in signature else taken
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _open(call: Call) -> Any:
    """With an opener, the file keeps the name that it was given."""
    return call.run(opener=call.get("opener") or (lambda path, flags: os.open(path, flags, 0o666)))


def _take(handler: Handler, call: Call) -> Any:
    return handler(call)


@functools.cache
def _hide_from_compiler() -> None:
    def hide(torch: Any) -> None:
        from onemesh._torch.compiler import uncompiled

        global _take
        _take = uncompiled(_take)

    when_imported("torch", hide)


class _Intercepted:
    """In a class, it stays unbound as a built-in function does, unless its first parameter is `self`."""

    def __init__(self, signature: str, original: Any, handler: Handler) -> None:
        functools.update_wrapper(self, original, updated=())
        self.name, _, parameters = signature.removesuffix(")").partition("(")
        self.parameters = tuple(filter(None, parameters.split(", ")))
        self.original, self._handler = original, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.lifted:
            return self.original(*args, **kwargs)
        try:
            return _take(self._handler, Call(self, args, kwargs))
        except BaseException as error:  # a missing file would show a dozen frames of ours
            trace = error.__traceback__
            while trace and trace.tb_frame.f_code.co_filename.startswith(_TOOLS):
                trace = trace.tb_next
            is_systems = isinstance(error, OSError) and self.name.startswith(("os:", "io:"))
            error.__traceback__ = None if is_systems else trace
            raise

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return (
            types.MethodType(self, instance)
            if instance is not None and self.parameters[:1] in (("self",), ("cls",))
            else self
        )

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.original)

    def __reduce__(self) -> str:
        return self.name.partition(":")[2]


def _replace(handlers: Mapping[str, Handler]) -> None:
    functions = {}
    for signature, handler in handlers.items():
        module, _, path = signature.partition("(")[0].partition(":")
        *owners, name = path.split(".")
        with contextlib.suppress(AttributeError):
            owner = functools.reduce(getattr, owners, sys.modules[module])
            original = getattr(owner, name)
            setattr(owner, name, taken := _Intercepted(signature, original, handler))
            if not inspect.isclass(owner):
                taken.__module__, functions[id(original)] = module, taken
    if functions:
        _rebind(functions)


def _rebind(functions: Mapping[int, _Intercepted]) -> None:
    """Replace the functions of these ids wherever a module has bound them."""
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), types.ModuleType)]
    for names in (object.__getattribute__(module, "__dict__") for module in modules):  # lazy ones stay so
        if not functions.keys().isdisjoint(map(id, list(names.values()))):
            names.update(
                {name: functions[id(value)] for name, value in list(names.items()) if id(value) in functions}
            )
    for module in filter(None, map(sys.modules.get, _EARLY_BINDERS)):
        for kind in filter(inspect.isclass, list(vars(module).values())):
            for name, member in list(vars(kind).items()):
                if id(function := getattr(member, "__func__", member)) in functions:
                    setattr(kind, name, functions[id(function)])
                elif inspect.isfunction(function) and function.__defaults__:
                    function.__defaults__ = tuple(
                        functions.get(id(each), each) for each in function.__defaults__
                    )
    if sources := sys.modules.get("numpy.lib._datasource"):  # under `np.savetxt` and `np.loadtxt`
        openers = sources._file_openers._file_openers
        openers[None] = functions.get(id(openers[None]), openers[None])
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([functions[id(each)] for each in able if id(each) in functions])
