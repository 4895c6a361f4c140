"""Values as JSON and raw bytes, for ranks that share no secret.

Reading imports nothing, and calls nothing that the sender chooses freely. A value is a JSON scalar, or a list
that begins with the name of its kind.
"""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onemesh.errors import Error, RankError, UnimplementedError
from onemesh.job.comm.secret import VARIABLE

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_TEXTS: dict[type, Callable[[str], Any]] = {
    **{
        kind: kind for kind in (complex, decimal.Decimal, fractions.Fraction, pathlib.PosixPath, torch.device)
    },
    **{kind: kind.fromisoformat for kind in (datetime.datetime, datetime.date)},
    torch.dtype: {
        str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)
    }.__getitem__,
}
_PARSERS = {kind.__name__: parse for kind, parse in _TEXTS.items()}
_BUILTIN = {*_SCALARS[1:], *_SEQUENCES.values(), *_MAPPINGS.values()}
_OURS = tuple(f"onemesh.{part}." for part in ("step", "state", "tensor", "global_tensor", "_util"))
_BASES: tuple[Any, ...] = (collections.OrderedDict, dict, list, types.SimpleNamespace, object)


def dumps(value: Any) -> bytes:
    blobs: list[bytes] = []
    text = json.dumps([_encode(value, blobs), list(map(len, blobs))], separators=(",", ":"))
    return b"".join([text.encode(), b"\n", *blobs])


def loads(data: bytes | bytearray) -> Any:
    try:
        end, blobs = data.index(b"\n"), []
        tree, lengths = json.loads(data[:end])
        for length in lengths:
            blobs.append(memoryview(data)[end + 1 : end + 1 + length])
            end += length
        return _decode(tree, blobs)
    except Exception as error:
        raise RankError(
            f"a message from another rank is no plain data that this one knows ({error!r:.200})",
            hint=f"import a record's class on all ranks, or give all machines the same {VARIABLE}",
        ) from None


def _encode(x: Any, blobs: list[bytes]) -> Any:
    def each(values: Any) -> list[Any]:
        return [_encode(value, blobs) for value in values]

    def blob(data: bytes) -> int:
        blobs.append(data)
        return len(blobs) - 1

    kind = type(x)
    if kind in _SCALARS:
        return x
    if kind in _SEQUENCES.values():
        return [kind.__name__, *each(x)]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *each(x.items())]
    if kind is collections.defaultdict:
        return ["defaultdict", *each([x.default_factory, dict(x)])]
    if kind in _TEXTS:
        return [kind.__name__, str(x)]
    if kind in (range, slice):
        return [kind.__name__, *each([x.start, x.stop, x.step])]
    if kind in (bytes, bytearray):
        return [kind.__name__, blob(bytes(x))]
    if kind in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_quantized:
        flat = torch.empty(x.numel(), dtype=x.dtype, device="cpu").copy_(x.detach().reshape(-1))
        about = x.dtype, x.shape, x.device.type == "cuda", x.requires_grad, kind is torch.nn.Parameter
        return ["tensor", blob(flat.view(torch.uint8).numpy().tobytes()), *each(about)]
    if (kind is np.ndarray or isinstance(x, np.generic)) and x.dtype.kind in "biufcSUMm":
        return ["array", blob(x.tobytes()), *each([x.dtype.str, x.shape, kind is np.ndarray])]
    if isinstance(x, type) and _is_container(x):
        return ["class", *_name(x)]
    if not _is_record(kind):
        raise UnimplementedError(
            f"the ranks share no secret, so they send each other only plain data, and no {kind.__name__}",
            hint=f"give all machines the same {VARIABLE}, as from `openssl rand -hex 32`; or send tensors, "
            "arrays, numbers, strings, and containers and dataclasses of them",
        )
    if isinstance(x, enum.Enum):
        return ["record", *_name(kind), x.name, None]
    if isinstance(x, BaseException):
        try:
            return ["record", *_name(kind), *each([x.__reduce__()[1], vars(x)])]
        except Error:  # it keeps its class and its text
            return ["record", *_name(kind), *each([(str(x),), {}])]
    if _is_interned(kind):
        made = x.__reduce__()
        return [
            "interned",
            *_name(kind),
            *each([made] if isinstance(made, str) else [made[0].__name__, *made[1]]),
        ]
    items = list(x.items()) if isinstance(x, dict) else list(x) if isinstance(x, list | tuple) else None
    return ["record", *_name(kind), *each([items, _attributes(x)])]


def _decode(node: Any, blobs: list[memoryview]) -> Any:
    if type(node) in _SCALARS:
        return node
    tag, *parts = node[0], *(_decode(part, blobs) for part in node[1:])
    match tag, parts:
        case _ if tag in _SEQUENCES or tag in _MAPPINGS:
            return _SEQUENCES[tag](parts) if tag in _SEQUENCES else _MAPPINGS[tag](dict(parts))
        case _, [str(text)] if tag in _PARSERS:
            return _PARSERS[tag](text)
        case "defaultdict", [factory, items]:
            return collections.defaultdict(factory, items)
        case "range" | "slice", _:
            return (range if tag == "range" else slice)(*parts)
        case "bytes" | "bytearray", [index]:
            return (bytes if tag == "bytes" else bytearray)(blobs[index])
        case "tensor", [index, dtype, shape, on_gpu, requires_grad, is_parameter]:
            flat = torch.empty(len(blobs[index]) // dtype.itemsize, dtype=dtype, device="cpu")
            flat.view(torch.uint8).numpy()[:] = np.frombuffer(blobs[index], np.uint8)
            tensor = (flat.cuda() if on_gpu else flat).view(shape).detach()
            return (
                torch.nn.Parameter(tensor, requires_grad)
                if is_parameter
                else tensor.requires_grad_(requires_grad)
            )
        case "array", [index, str(dtype), shape, is_array]:
            array = np.frombuffer(blobs[index], dtype).reshape(shape).copy()  # NumPy refuses objects here
            return array if is_array else array[()]
        case "class", [module, name] if _is_container(kind := _find(module, name)):
            return kind
        case "interned", [module, name, maker, *args] if _is_interned(kind := _find(module, name)):
            found = vars(sys.modules[kind.__module__])[maker]
            if type(found) is kind or found.__annotations__["return"] is kind:
                return found if type(found) is kind else found(*args)
        case "record", [module, name, items, attributes] if _is_record(kind := _find(module, name)):
            return _record(kind, items, attributes)
    raise ValueError(f"{tag} {parts[:2]}")


def _record(kind: Any, items: Any, attributes: Any) -> Any:
    """Build an instance of `kind` without calling any method of a script's or a library's class."""
    if issubclass(kind, enum.Enum):
        return kind.__members__[items]
    if issubclass(kind, BaseException):
        builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        made = builtin.__new__(kind, *items)
        builtin.__init__(made, *items)
    elif issubclass(kind, tuple):
        made = tuple.__new__(kind, items)
    else:
        base = next(base for base in _BASES if issubclass(kind, base))
        made = base.__new__(kind)
        for item in items or ():
            list.append(made, item) if base is list else base.__setitem__(made, *item)
    for name, value in attributes.items():
        if isinstance(slot := getattr(kind, name, None), types.MemberDescriptorType):
            slot.__set__(made, value)
        else:
            vars(made)[name] = value
    return made


def _attributes(x: Any) -> dict[str, Any]:
    state = x.__getstate__() if "__getstate__" in vars(type(x)) else None
    if type(state) is dict:
        return state
    slots = [
        name
        for base in type(x).__mro__
        for name in vars(base).get("__slots__", ())
        if not name.startswith("__")
    ]
    return {**getattr(x, "__dict__", {}), **{name: getattr(x, name) for name in slots if hasattr(x, name)}}


def _is_record(kind: type) -> bool:
    """Whether a class only holds values: a dataclass, named tuple, enum, exception or one of ours."""
    holds = dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    holds = holds or issubclass(kind, enum.Enum | BaseException) or kind.__module__.startswith(_OURS)
    plain = holds or kind in (argparse.Namespace, types.SimpleNamespace)
    return plain and not hasattr(kind, "__del__") and not issubclass(kind, torch.Tensor)


def _is_interned(kind: type) -> bool:
    """Whether it is a class of ours whose equal values are one object, such as `om.sbp.split(1)`."""
    return kind.__module__.startswith(_OURS) and "__reduce__" in vars(kind)


def _is_container(kind: type) -> bool:
    """A class that travels may be called, so it must be one whose constructor only stores."""
    return kind in _BUILTIN or (issubclass(kind, list | tuple) and _is_record(kind))


def _name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _find(module: str, name: str) -> type:
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = vars(found)[part]
    if not isinstance(found, type):
        raise TypeError(f"{module}.{name} is no class")
    return found
