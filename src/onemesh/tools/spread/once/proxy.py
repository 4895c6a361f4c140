"""Functions that only rank 0 runs, and objects that only it has, such as a child process or a connection."""

import contextlib
import inspect
import itertools
import operator
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from onemesh._util import pytree
from onemesh.errors import UnimplementedError
from onemesh.job.comm import wire
from onemesh.tensor.redistribute import whole
from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.lead import Act, Lead, find_class

_serials = itertools.count()
_PLAIN = (str, bytes, int, float, bool, type(None))


def host(lead: Lead, call: Call, pretend: Act | None = None, about: Any = None) -> Any:
    """Make a call on rank 0 alone. The others get its result, and the draws that it has made."""
    scope = callers.scope()
    if scope is Scope.OWN:
        return call.run()
    args, kwargs = _arguments(call.name, call.args, call.kwargs)
    if scope is Scope.THREAD and about is None:
        about = [
            leaf for _, leaf in pytree.leaves([args, kwargs]) if isinstance(leaf, (*_PLAIN, os.PathLike))
        ]
    value = _run(lead, call.name, lambda: call.original(*args, **kwargs), about, pretend, lead.change)
    if scope is Scope.SCRIPT:
        python, numpy, own = lead.read("draws", _generators)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(own), dtype=torch.uint8))
    return value


def host_instances(lead: Lead, kind: type, accepts: Callable[[type], bool] = lambda kind: True) -> None:
    """Have the script's instances of a class live on rank 0."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if callers.scope() not in (Scope.SCRIPT, Scope.THREAD) or not accepts(cls):
            return object.__new__(cls)
        args, kwargs = _arguments(cls.__name__, args, kwargs)
        return _run(lead, cls.__name__, lambda: cls(*args, **kwargs), None, None, lead.change, True)

    kind.__new__ = staticmethod(new)  # type: ignore[assignment]


def real(value: Any) -> Any:
    """On rank 0: what a proxy stands for. Other values stay."""
    return value._proxied[1] if type(value) is Proxy else value


def gathered(value: Any) -> Any:
    """With whole tensors, which one rank can read alone."""
    if all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in pytree.tensors(value)):
        return value
    return pytree.map_tensors(lambda x: x.full_tensor() if isinstance(x, DTensor) else whole(x), value)


def _generators() -> Any:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()


def _arguments(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """What takes all ranks is done first: gathering tensors, and running the script's generators."""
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


def _run(
    lead: Lead, name: str, act: Act, about: Any, pretend: Act | None, through: Any, live: bool = False
) -> Any:
    """`act`'s result as a copy where it can travel, and else as a proxy."""
    mine = []

    def pack() -> Any:
        mine.append(value := act())
        if type(value) in _PLAIN:
            return (value,)
        if not (live or _is_live(value)):
            with contextlib.suppress(Exception):
                return None, wire.dumps(value)
        return next(_serials), type(value).__module__, type(value).__qualname__

    match through(name, pack, pretend and (lambda: (pretend(),)), about):
        case (serial, module, kind):
            return Proxy(lead, mine[0] if mine else None, name, serial, find_class(module, kind))
        case (None, data):
            return mine[0] if mine else wire.loads(data)
        case (value,):
            return value


def _is_live(value: Any) -> bool:
    """Whether a copy would not act as the value does."""
    has_state = isinstance(value, Iterator | contextlib.AbstractContextManager) and not isinstance(
        value, os.PathLike
    )
    return has_state or inspect.isroutine(value) or type(value).__module__.endswith(".managers")


class Proxy:
    """Stands, on each rank, for an object of rank 0."""

    _proxied: tuple[Lead, Any, str, int, type]

    def __init__(self, *proxied: Any) -> None:
        vars(self)["_proxied"] = proxied

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks it; a constructor does not."""
        return self._proxied[4]

    def __del__(self) -> None:
        with callers.own():  # the object may clean up
            vars(self).clear()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _use(self, "pickle", lambda it: it.__reduce_ex__(protocol))

    def __getattr__(self, name: str) -> Any:
        return _use(self, name, lambda it: getattr(it, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if callers.scope() is not Scope.OWN:
            args, kwargs = _arguments(self._proxied[2], args, kwargs)
        return _use(self, "", lambda it: it(*args, **kwargs))

    def __enter__(self) -> Any:
        return _use(self, "__enter__", lambda it: it.__enter__())

    def __exit__(self, *error: Any) -> Any:
        return _use(self, "__exit__", lambda it: it.__exit__(*error))


def _use(proxy: Proxy, name: str, use: Callable[[Any], Any]) -> Any:
    lead, it, owner, serial, _ = proxy._proxied
    name, scope = f"{owner}.{name}".removesuffix(".")[-80:], callers.scope()
    if scope in (Scope.SCRIPT, Scope.THREAD):
        return _run(lead, name, lambda: use(it), serial, None, lead.read)
    if lead.leads:
        return use(it)
    if scope is Scope.ASIDE:
        return proxy
    raise UnimplementedError(
        f"under onemesh spread, `{owner.replace(':', '.')}` has made an object that only rank 0 has, but a "
        "data set or a library uses it on another rank",
        hint="make it inside the data set's `__getitem__`; open a database that is only read with "
        "`sqlite3.connect('file:PATH?mode=ro', uri=True)`",
    )


def _forward(name: str, function: Callable[..., Any]) -> None:
    setattr(Proxy, name, lambda self, *args: _use(self, name, lambda it: function(it, *map(real, args))))


for _function in (iter, next, len, bool, repr, str, setattr, dir):
    _forward(f"__{_function.__name__}__", _function)
for _name in ("getitem", "setitem", "delitem", "contains"):
    _forward(f"__{_name}__", getattr(operator, _name))
