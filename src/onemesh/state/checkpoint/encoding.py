"""Python values as JSON and back, with no pickle. Tensors, arrays and bytes leave only a name in it.

The class of a dataclass or an enum is stored by name, but never imported by name, so a load runs no code of
the file's choosing. docs/checkpoint-format.md lists the forms.
"""

import argparse
import contextlib
import copy
import dataclasses
import enum
import importlib.util
import inspect
import math
import pathlib
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from onemesh.errors import CheckpointError
from onemesh.state.checkpoint.tensor_io import Stored, torch_dtype

MAX_DEPTH = 32

Store = Callable[[torch.Tensor, str], str]
"""Takes a tensor and its key; returns the name under which it will be stored."""
Fetch = Callable[[str, Any], torch.Tensor]
"""Takes a stored name and the live value in its place, if any; returns the tensor (`meta` in a dry run)."""

_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter"}
_SEQUENCES: dict[type, str] = {tuple: "tuple", torch.Size: "size", set: "set", frozenset: "frozenset"}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_BY_TAG = {tag: kind for kind, tag in (_MAPPINGS | _SEQUENCES).items()}
_NAMESPACES = {"argparse": argparse.Namespace, "simple": SimpleNamespace}
_ARRAY_KINDS = "biufcmMSU"
# The start of OmegaConf's `${oc.env:TOKEN}`, with the backslashes before it.
_RESOLVER = re.compile(r"(\\*)\$\{(?=[^{}:]*:)")


def encode(value: Any, key: str, store: Store, depth: int = 0) -> Any:
    """`value` as JSON. Types are matched exactly: a subclass would come back as something else."""
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if abs(value) < 2**53 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": store(value, key)}
    if depth >= MAX_DEPTH:
        raise CheckpointError(f"cannot save {key!r}: it is nested over {MAX_DEPTH} deep, or holds itself")

    def items() -> list[Any]:
        return [encode(item, f"{key}/{index}", store, depth + 1) for index, item in enumerate(value)]

    def pairs() -> list[Any]:
        return [
            [encode(name, key, _refuse_as_key, depth + 1), encode(item, f"{key}/{name}", store, depth + 1)]
            for name, item in value.items()
        ]

    if kind is list:
        return items()
    if kind in _MAPPINGS:
        return {_MAPPINGS[kind]: pairs()}
    if kind in (set, frozenset):  # sorted, because the order of strings differs from rank to rank
        members = [encode(item, key, _refuse_as_key, depth + 1) for item in value]
        return {_SEQUENCES[kind]: sorted(members, key=repr)}
    if kind in _SEQUENCES:
        return {_SEQUENCES[kind]: items()}
    if kind is deque:
        return {"deque": [value.maxlen, items()]}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"default_dict": [value.default_factory.__name__, pairs()]}
    if parts := _split_settings(value):
        return {parts[0]: [parts[1], encode(parts[2], key, store, depth + 1)]}
    return _encode_leaf(value, key, store)


def _encode_leaf(value: Any, key: str, store: Store) -> Any:
    kind = type(value)
    if kind is bytes:
        return {"bytes": value.hex() if len(value) <= 256 else {"tensor": store(_as_tensor(value), key)}}
    if kind is complex:
        return {"complex": [repr(value.real), repr(value.imag)]}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: str(value).removeprefix("torch.")}
    if isinstance(value, pathlib.Path):
        return {"path": str(value)}
    if isinstance(value, np.dtype) and value.kind in _ARRAY_KINDS:
        return {"numpy_dtype": value.str}
    if isinstance(value, np.generic) and value.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(value)
        return {"numpy_scalar": [array.dtype.str, array.tobytes().hex()]}
    if kind is np.ndarray and value.dtype.kind in _ARRAY_KINDS:
        data = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return {"ndarray": [value.dtype.str, list(value.shape), {"tensor": store(_as_tensor(data), key)}]}
    raise CheckpointError(
        f"cannot save {key!r}: a {kind.__name__} is neither a tensor, an array nor a plain value",
        hint="leave functions out, or keep their names"
        if inspect.isroutine(value)
        else "turn it into dicts, lists, numbers and strings, or give it `state_dict` and `load_state_dict`",
    )


def _as_tensor(data: Any) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8) if isinstance(data, bytes) else data)


def _refuse_as_key(tensor: torch.Tensor, key: str) -> str:
    raise CheckpointError(f"cannot save {key!r}: it has a tensor or long bytes as a key or set member")


def decode(node: Any, live: Any, fetch: Fetch) -> Any:
    """The value that `encode` made `node` of. `live` is the value that it will replace."""
    if isinstance(node, list):
        olds = list(live) if isinstance(live, list | tuple | deque) else []
        return [decode(item, olds[i] if i < len(olds) else None, fetch) for i, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag == "tensor":
        return fetch(body, live)
    if tag in _MAPPINGS.values():
        return _BY_TAG[tag](_decode_pairs(body, live, fetch))
    if tag in _SEQUENCES.values():
        return _BY_TAG[tag](decode(body, live, fetch))
    if tag == "deque":
        return deque(decode(body[1], live, fetch), body[0])
    if tag == "default_dict":
        return defaultdict(_FACTORIES[body[0]], _decode_pairs(body[1], live, fetch))
    if tag in ("namespace", "dataclass", "enum", "omegaconf"):
        return _build_settings(tag, body[0], decode(body[1], fields(live), fetch), live)
    if tag == "bytes":
        if isinstance(body, str):
            return bytes.fromhex(body)
        data = fetch(body["tensor"], None)
        return b"" if data.is_meta else data.numpy().tobytes()
    if tag == "ndarray":
        dtype, data = _numpy_dtype(body[0]), fetch(body[2]["tensor"], None)
        if math.prod(body[1]) * dtype.itemsize != data.nbytes:
            raise ValueError(f"an array of shape {body[1]} has {data.nbytes} bytes")
        return None if data.is_meta else np.ndarray(body[1], dtype, data.numpy())
    return _LEAVES[tag](body)


def decode_on_meta(node: Any, tensors: Mapping[str, Stored]) -> Any:
    """`decode` with tensors on `meta`. It reads nothing, and raises where the real one would."""
    return decode(node, None, lambda name, _: tensors[name].empty("meta"))


def _decode_pairs(pairs: list[Any], live: Any, fetch: Fetch) -> dict[Any, Any]:
    olds = live if isinstance(live, Mapping) and not is_omegaconf(live) else {}
    keys = [decode(key, None, fetch) for key, _ in pairs]
    return {key: decode(item, olds.get(key), fetch) for key, (_, item) in zip(keys, pairs, strict=True)}


def _numpy_dtype(text: str) -> np.dtype[Any]:
    dtype = np.dtype(text)
    if dtype.kind not in _ARRAY_KINDS:  # an object array would take the file's bytes for addresses
        raise ValueError(f"NumPy dtype {text!r}")
    return dtype


_LEAVES: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": lambda pair: complex(*map(float, pair)),
    "range": lambda numbers: range(*numbers),
    "dtype": torch_dtype,
    "device": lambda text: torch.device(text),
    "path": pathlib.Path,
    "numpy_dtype": _numpy_dtype,
    "numpy_scalar": lambda pair: np.ndarray((), _numpy_dtype(pair[0]), bytes.fromhex(pair[1]))[()],
}


def tensor_names(node: Any) -> list[str]:
    """The stored names that an encoded value refers to, in order."""
    if isinstance(node, dict) and isinstance(node.get("tensor"), str):
        return [node["tensor"]]
    members = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [name for member in members for name in tensor_names(member)]


def is_omegaconf(value: Any) -> bool:
    library = sys.modules.get("omegaconf")
    return library is not None and library.OmegaConf.is_config(value)


def fields(value: Any) -> dict[str, Any] | None:
    """The fields of a namespace or a dataclass; None for anything else."""
    if type(value) in _NAMESPACES.values():
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (each.name for each in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def _split_settings(value: Any) -> tuple[str, str, Any] | None:
    """A tag, a kind and the plain contents, if `value` is an enum, a config, a namespace or a dataclass."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return "enum", _class_name(kind), value.value
    if is_omegaconf(value):
        is_struct = sys.modules["omegaconf"].OmegaConf.is_struct(value)
        return "omegaconf", "struct" if is_struct else "open", _config_contents(value)
    if (found := fields(value)) is None:
        return None
    name = next((name for name, each in _NAMESPACES.items() if each is kind), None)
    return ("namespace", name, found) if name else ("dataclass", _class_name(kind), found)


def _build_settings(tag: str, kind: str, contents: Any, live: Any) -> Any:
    """The inverse of `_split_settings`. Without its class, a dataclass is a namespace, an enum its value."""
    if tag == "namespace":
        return _NAMESPACES[kind](**contents)
    if tag == "omegaconf":
        if importlib.util.find_spec("omegaconf") is None:
            return contents
        from omegaconf import OmegaConf

        config = OmegaConf.create(contents, flags={"allow_objects": True})
        OmegaConf.set_struct(config, kind == "struct")
        return config
    found = _find_class(kind, live)
    if tag == "enum":
        with contextlib.suppress(ValueError):  # it has lost that member
            return found(contents) if found and issubclass(found, enum.Enum) else contents
        return contents
    if not (found and dataclasses.is_dataclass(found)):
        return SimpleNamespace(**contents)
    return _build_dataclass(found, contents, live)


def _build_dataclass(kind: Any, contents: dict[str, Any], live: Any) -> Any:
    """An instance that is made without `__init__`, whose `__post_init__` has seen these values already."""
    value = copy.copy(live) if type(live) is kind else object.__new__(kind)
    for each in dataclasses.fields(kind):
        if each.name in contents:
            object.__setattr__(value, each.name, contents[each.name])
        elif not hasattr(value, each.name):  # a field that is newer than the checkpoint
            if each.default_factory is not dataclasses.MISSING:
                object.__setattr__(value, each.name, each.default_factory())
            elif each.default is not dataclasses.MISSING:
                object.__setattr__(value, each.name, each.default)
    return value


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str, live: Any) -> Any:
    """The class of that name. That of the live value counts, even if it has moved to another module."""
    module, _, path = name.partition(":")
    if type(live).__name__ == path.rpartition(".")[2]:
        return type(live)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _config_contents(config: Any) -> Any:
    """A config as plain containers. A part's references are resolved from its root, which OmegaConf hides.

    A whole config is stored as written. No resolver is ever called, so `${oc.env:TOKEN}` stores no secret,
    not even through a reference.
    """
    library = sys.modules["omegaconf"].OmegaConf
    root, keys = config, []
    while root._get_parent() is not None:
        keys.append(root._key())
        root = root._get_parent()
    with contextlib.suppress(Exception):  # a reference leads nowhere
        if keys:
            escaped = _escape_resolvers(library.to_container(root))
            part = library.create(escaped, flags={"allow_objects": True})
            for key in reversed(keys):
                part = part[key]
            return library.to_container(part, resolve=True)
    return library.to_container(config)


def _escape_resolvers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape_resolvers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escape_resolvers, value))
    # OmegaConf reads backslashes before `${` in pairs, and an odd one makes it text.
    return _RESOLVER.sub(r"\1\1\\${", value) if isinstance(value, str) else value
