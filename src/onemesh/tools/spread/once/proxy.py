"""Functions that only rank 0 runs, and objects that only it has, such as a child process or a connection."""

import contextlib
import inspect
import itertools
import operator
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from onemesh._util import pytree
from onemesh._util.shards import is_shard
from onemesh.errors import UnimplementedError
from onemesh.job.comm import wire
from onemesh.tensor.redistribute import whole
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.rank_zero import Act, find_class, rank_zero

_serials = itertools.count()
_PLAIN = (str, bytes, int, float, bool, type(None))
_FORWARDED: tuple[Callable[..., Any], ...] = (
    *(iter, next, len, bool, repr, str, setattr, dir),
    *(operator.getitem, operator.setitem, operator.delitem, operator.contains),
)


def on_rank_zero(call: Call, alone: Act | None = None, about: Any = None) -> Any:
    """Make a call on rank 0 only. The others get its result, and the state of its generators after it.

    `alone` and `about` are those of `RankZero.read`. By default a thread's calls pair by their arguments.
    """
    scope = callers.scope()
    if scope is Scope.LOCAL:
        return call.run()
    args, kwargs = _arguments(call.name, call.args, call.kwargs)
    if scope is Scope.THREAD and about is None:
        about = [x for _, x in pytree.leaves([args, kwargs]) if isinstance(x, (*_PLAIN, os.PathLike))]
    value = _share(rank_zero.change, call.name, lambda: call.original(*args, **kwargs), alone, about)
    if scope is Scope.SCRIPT:
        python, numpy, own = rank_zero.read("draws", _generators)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(own), dtype=torch.uint8))
    return value


def proxy_instances(kind: type, accepts: Callable[[type], bool] = lambda kind: True) -> None:
    """Have rank 0 make the script's instances of a class, and give every rank a `Proxy`."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if callers.scope() not in (Scope.SCRIPT, Scope.THREAD) or not accepts(cls):
            return object.__new__(cls)
        args, kwargs = _arguments(cls.__name__, args, kwargs)
        return _share(rank_zero.change, cls.__name__, lambda: cls(*args, **kwargs), live=True)

    kind.__new__ = staticmethod(new)  # type: ignore[assignment]


def real(value: Any) -> Any:
    """On rank 0: what a proxy stands for. Other values stay."""
    return value._proxied.target if type(value) is Proxy else value


def gathered(value: Any) -> Any:
    """A pytree with its sharded tensors gathered, so that one rank can read it alone."""
    if all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in pytree.tensors(value)):
        return value
    return pytree.map_tensors(lambda x: cast(Any, x).full_tensor() if is_shard(x) else whole(x), value)


def _generators() -> Any:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()


def _arguments(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Arguments for rank 0. All ranks gather the tensors and run the generators among them first."""
    if any(callable(kwargs.get(each)) for each in ("callback", "error_callback")) or "add_done" in name:
        raise UnimplementedError(
            f"under onemesh spread, a callback of `{name}` would run on one rank only",
            hint="get the result in the main thread",
        )

    def prepare(value: Any) -> Any:
        if type(value) is Proxy:
            return real(value)
        if inspect.isgenerator(value) and "imap" not in name:  # that one may be fed for ever
            return iter(list(value))
        return gathered(value)

    return tuple(map(prepare, args)), {name: prepare(value) for name, value in kwargs.items()}


def _share(
    through: Any, name: str, act: Act, alone: Act | None = None, about: Any = None, live: bool = False
) -> Any:
    """Run `act` by `rank_zero.read` or `.change`. Its result is copied if it can be, and else proxied."""
    mine = []

    def pack() -> Any:
        mine.append(value := act())
        if type(value) in _PLAIN:
            return (value,)
        if not (live or _is_live(value)):
            with contextlib.suppress(Exception):
                return None, wire.dumps(value)
        return next(_serials), type(value).__module__, type(value).__qualname__

    match through(name, pack, alone and (lambda: (alone(),)), about):
        case (serial, module, kind):
            return Proxy(mine[0] if mine else None, name, serial, find_class(module, kind))
        case (None, data):
            return mine[0] if mine else wire.loads(data)
        case (value,):
            return value


def _is_live(value: Any) -> bool:
    """Whether a copy would not act as the value does."""
    if isinstance(value, os.PathLike):  # a `Path` is a context manager too
        return False
    has_state = isinstance(value, Iterator | contextlib.AbstractContextManager)
    return has_state or inspect.isroutine(value) or type(value).__module__.endswith(".managers")


class _Proxied(NamedTuple):
    target: Any  # None on the other ranks
    origin: str  # the call that has made it
    serial: int
    kind: type


class Proxy:
    """Stands, on every rank, for an object of rank 0. Each use of it is a call that rank 0 makes."""

    _proxied: _Proxied

    def __init__(self, *fields: Any) -> None:
        vars(self)["_proxied"] = _Proxied(*fields)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks it; a constructor does not."""
        return self._proxied.kind

    def __del__(self) -> None:
        with callers.local():  # the object may clean up
            vars(self).clear()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _use(self, "pickle", lambda it: it.__reduce_ex__(protocol))

    def __getattr__(self, name: str) -> Any:
        return _use(self, name, lambda it: getattr(it, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if callers.scope() is not Scope.LOCAL:
            args, kwargs = _arguments(self._proxied.origin, args, kwargs)
        return _use(self, "", lambda it: it(*args, **kwargs))


def _use(proxy: Proxy, name: str, use: Callable[[Any], Any]) -> Any:
    it, origin, serial, _ = proxy._proxied
    name, scope = f"{origin}.{name}".removesuffix(".")[-80:], callers.scope()
    if scope in (Scope.SCRIPT, Scope.THREAD):
        return _share(rank_zero.read, name, lambda: use(it), about=serial)
    if rank_zero.is_me:
        return use(it)
    if scope is Scope.BACKGROUND:
        return proxy
    raise UnimplementedError(
        f"under onemesh spread, `{origin.replace(':', '.')}` has made an object that only rank 0 has, but a "
        "data set or a library uses it on another rank",
        hint="make it inside the data set's `__getitem__`; open a database that is only read with "
        "`sqlite3.connect('file:PATH?mode=ro', uri=True)`",
    )


def _forward(name: str, function: Callable[..., Any]) -> None:
    """Python looks special methods up on the class, and never asks `__getattr__` for them."""
    setattr(Proxy, name, lambda self, *args: _use(self, name, lambda it: function(it, *map(real, args))))


for _function in _FORWARDED:
    _forward(f"__{_function.__name__}__", _function)
_forward("__enter__", lambda it: it.__enter__())
_forward("__exit__", lambda it, *error: it.__exit__(*error))
