"""Replace Python functions by handlers, for the rest of the process. The sandbox and `spread` build on this.

    intercept({"os:rename(src, dst)": lambda call: call.run(dst=elsewhere(call.get("dst")))})

Unlike `Patches`, an interception needs no torch, waits until its module is imported, reaches names that were
bound by `from os import ...`, and is never undone, since exit handlers and finalizers write files too.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onemesh._util import import_hook

_TOOLS = os.path.dirname(os.path.dirname(__file__))
# These keep functions of `os` in classes and in default arguments.
_EARLY_BINDERS = ("tempfile", "pathlib", "glob")


class Call:
    """An intercepted call.

    Attributes:
        name: The function, as in `os:rename`.
        parameters: The names that its signature in `intercept` gives to the first parameters.
    """

    def __init__(self, function: "_Intercepted", args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.name, self.parameters, self.original = function.name, function.parameters, function.original
        self.args, self.kwargs = args, kwargs

    def get(self, name: str, position: int | None = None) -> Any:
        """An argument, or None. One that is not among `parameters` may need its `position`."""
        position = self.parameters.index(name) if name in self.parameters else position
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name)

    def run(self, **replaced: Any) -> Any:
        """Call the original function, with some arguments replaced."""
        given = [replaced.pop(name, arg) for name, arg in zip(self.parameters, self.args, strict=False)]
        return self.original(*given, *self.args[len(given) :], **self.kwargs | replaced)


Handler = Callable[[Call], Any]
Handlers = dict[str | tuple[str, ...], Handler]  # by a signature, or by several


class _Thread(threading.local):
    lifted = False
    replaced: dict[int, Any] | None = None  # under `in_one_pass`, each new function by its original's id


_thread = _Thread()


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """A block in which this thread calls the original functions."""
    before, _thread.lifted = _thread.lifted, True
    try:
        yield
    finally:
        _thread.lifted = before


def intercept(handlers: Handlers) -> None:
    """Give each call of `module:name(first, parameters)` to its handler, once that module is imported.

    A method's first parameter is `self` or `cls`. A function that the installed version lacks is skipped.
    """
    _hide_from_compiler()
    by_module: dict[str, dict[str, Handler]] = {}
    for signatures, handler in handlers.items():
        for signature in [signatures] if isinstance(signatures, str) else signatures:
            by_module.setdefault(signature.partition(":")[0], {})[signature] = handler
    with in_one_pass():
        for name, wanted in by_module.items():
            import_hook.when_imported(name, functools.partial(_replace, wanted))


@contextlib.contextmanager
def in_one_pass() -> Iterator[dict[int, Any]]:
    """Put off the search for other names of intercepted functions, which reads all modules, to the end."""
    if _thread.replaced is not None:
        yield _thread.replaced
        return
    _thread.replaced = replaced = dict[int, Any]()
    try:
        yield replaced
    finally:
        _thread.replaced = None
        if replaced:
            _rebind(replaced)


def _handle(handler: Handler, call: Call) -> Any:
    return handler(call)


@functools.cache
def _hide_from_compiler() -> None:
    """Keep `torch.compile` from tracing into handlers, once torch is imported."""

    def hide(torch: Any) -> None:
        from onemesh._torch.compiler import uncompiled

        global _handle
        _handle = uncompiled(_handle)

    import_hook.when_imported("torch", hide)


class _Intercepted:
    """What takes a function's place. Like a built-in function, it binds no instance unless it is a method."""

    def __init__(self, signature: str, original: Any, handler: Handler) -> None:
        functools.update_wrapper(self, original, updated=())
        self.name, _, parameters = signature.removesuffix(")").partition("(")
        self.parameters = tuple(filter(None, parameters.split(", ")))
        self.original, self._handler = original, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.lifted:
            return self.original(*args, **kwargs)
        try:
            return _handle(self._handler, Call(self, args, kwargs))
        except BaseException as error:  # a missing file would show a dozen frames of ours
            trace = error.__traceback__
            while trace and trace.tb_frame.f_code.co_filename.startswith(_TOOLS):
                trace = trace.tb_next
            is_system_call = isinstance(error, OSError) and self.name.startswith(("os:", "io:"))
            error.__traceback__ = None if is_system_call else trace
            raise

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = self.parameters[:1] in (("self",), ("cls",))
        return types.MethodType(self, instance) if is_method and instance is not None else self

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.original)

    def __reduce__(self) -> str:
        return self.name.partition(":")[2]


def _replace(handlers: Mapping[str, Handler], _: object) -> None:
    with in_one_pass() as replaced:
        for signature, handler in handlers.items():
            module, path = signature.partition("(")[0].split(":")
            *owners, name = path.split(".")
            with contextlib.suppress(AttributeError):
                owner = functools.reduce(getattr, owners, sys.modules[module])
                if "(cls" in signature:
                    _set(owner, name, classmethod(_Intercepted(signature, vars(owner)[name], handler)))
                    continue
                _set(owner, name, new := _Intercepted(signature, getattr(owner, name), handler))
                if not inspect.isclass(owner):
                    new.__module__, replaced[id(new.original)] = module, new


def _set(owner: Any, name: str, value: Any) -> None:
    """`setattr`, also for a compiled class that refuses it, such as `datetime`."""
    try:
        setattr(owner, name, value)
    except TypeError:
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _rebind(functions: Mapping[int, _Intercepted]) -> None:
    """Modules have bound the originals under names of their own, NumPy in a private table of openers."""

    def current(value: Any) -> Any:
        return functions.get(id(value), value)

    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), types.ModuleType)]
    for names in (object.__getattribute__(module, "__dict__") for module in modules):  # lazy ones stay so
        if not functions.keys().isdisjoint(map(id, list(names.values()))):
            names.update({name: current(x) for name, x in list(names.items()) if id(x) in functions})
    for module in filter(None, map(sys.modules.get, _EARLY_BINDERS)):
        for kind in filter(inspect.isclass, list(vars(module).values())):
            for name, member in list(vars(kind).items()):
                if id(function := getattr(member, "__func__", member)) in functions:
                    setattr(kind, name, current(function))
                elif inspect.isfunction(function) and function.__defaults__:
                    function.__defaults__ = tuple(map(current, function.__defaults__))
    if sources := sys.modules.get("numpy.lib._datasource"):  # under `np.savetxt` and `np.loadtxt`
        openers = sources._file_openers._file_openers
        openers[None] = current(openers[None])
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update(list(map(current, able)))
