"""A logger's `config`: any object as valid JSON without secrets, and its file."""

import argparse
import contextlib
import dataclasses
import filecmp
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from onemesh.errors import InvalidArgumentError
from onemesh.state.logs.redaction import HIDDEN, is_secret, is_secret_within, redact

NAME = "config.json"
_DEEPEST, _MOST = 32, 1_000_000
_LEFT_OUT = "..."
_SHORTEST = 8  # a shorter secret could not be told from other text


class Config:
    """A run's settings, without their secrets.

    Attributes:
        values: The settings as JSON values.
    """

    def __init__(self, config: Any) -> None:
        if config is not None and _fields(config) is None:
            kinds = "a mapping, a dataclass or an argparse.Namespace"
            raise InvalidArgumentError(f"config must be {kinds}, not a {type(config).__name__}")
        self._values_left = _MOST
        # What is known for a secret in one place is hidden in all: a config may resolve `${oc.env:HF_TOKEN}`.
        self._known = {text for name, text in os.environ.items() if is_secret(name, text) and text[0] != "/"}
        found = {} if config is None else self._plain(config, ())
        known = sorted((each for each in self._known if len(each) >= _SHORTEST), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, known)) or "(?!)")
        self.values: dict[str, Any] = _map_texts(lambda text: self._pattern.sub(HIDDEN, text), found)

    def redact(self, text: str) -> str:
        """Any text, without these settings' secrets."""
        return self._pattern.sub(HIDDEN, redact(text))

    def redact_arguments(self, arguments: Sequence[str]) -> list[str]:
        """A command line, without these settings' secrets and the values of flags such as `--token`."""
        pairs = itertools.pairwise(["", *arguments])
        return [
            HIDDEN if _is_flag(flag) and is_secret(flag, each) else self.redact(each) for flag, each in pairs
        ]

    def _plain(self, value: Any, within: tuple[int, ...]) -> Any:
        """`value` as JSON. `within` has the ids of the containers around it."""
        self._values_left -= 1
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() < 1000 else hex(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else json.dumps(value)
        if isinstance(value, bytes | bytearray):
            return self._text(value.decode(errors="backslashreplace"))
        if isinstance(value, str):
            return self._text(value)
        if id(value) in within or len(within) >= _DEEPEST:
            return _LEFT_OUT
        try:
            if (fields := _fields(value)) is not None:
                return self._mapping(fields, (*within, id(value)))
            if isinstance(value, Sequence | Set) and not isinstance(value, range):
                return self._list(value, (*within, id(value)))
            text = str(value)
            for secret in _secret_attributes(value, 3):  # its text may show one without its name
                self._known.add(secret)
                text = text.replace(secret, HIDDEN)
            return self._text(text)
        except Exception:  # its own methods fail
            return f"<{type(value).__name__}>"

    def _mapping(self, fields: Mapping[Any, Any], within: tuple[int, ...]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key in fields:
            if self._values_left <= 0:
                return found | {_LEFT_OUT: _LEFT_OUT}
            name = self._plain(key, within)
            self._values_left += 1
            name = name if isinstance(name, str) else json.dumps(name)
            try:
                value = self._plain(fields[key], within)
            except Exception as error:  # OmegaConf's, for a value that is missing or cannot be resolved
                value = f"<{type(error).__name__}>"
            # `{"name": "HF_TOKEN", "value": ...}` is how clusters list variables.
            called = str(found.get("name", found.get("key", name))) if name == "value" else name
            found[_unique(name, found)] = self._unless_secret(called, value)
        return found

    def _list(self, items: Any, within: tuple[int, ...]) -> list[Any]:
        found: list[Any] = []
        for item in sorted(items, key=str) if isinstance(items, Set) else items:
            if self._values_left <= 0:
                return [*found, _LEFT_OUT]
            value = self._plain(item, within)
            if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str):  # as in `items()`
                value[1] = self._unless_secret(value[0], value[1])
            found.append(self._unless_secret(found[-1], value) if found and _is_flag(found[-1]) else value)
        return found

    def _unless_secret(self, name: str, value: Any) -> Any:
        """`value`, or `***` if its name says that it is a secret."""
        if not is_secret(name, value):
            inner = value.items() if isinstance(value, dict) else ()
            for key in [key for key, each in inner if is_secret_within(name, key, each)]:
                value[key] = self._unless_secret("token", value[key])
            return value
        if isinstance(value, str | list):  # a dict of credentials also holds harmless texts, such as a region
            self._known.update(
                each for each in ([value] if isinstance(value, str) else value) if type(each) is str
            )
        return HIDDEN

    def _text(self, text: str) -> str:
        return redact(str.encode(text, errors="backslashreplace").decode(), self._known.add)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return value if isinstance(value, Mapping) else None


def _secret_attributes(value: Any, depth: int) -> Iterator[str]:
    """The secrets among an object's attributes."""
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    for name, item in (
        value if isinstance(value, dict) else {**slots, **getattr(value, "__dict__", {})}
    ).items():
        if isinstance(item, str):
            yield from [item] * is_secret(str(name), item)
        elif depth and not isinstance(item, int | float | type):
            yield from _secret_attributes(item, depth - 1)


def _is_flag(item: Any) -> bool:
    return isinstance(item, str) and item.startswith("--") and "=" not in item


def _unique(name: str, taken: Mapping[str, Any]) -> str:
    """`name`, made unique: the keys `1` and `"1"` become one text, and so do two secrets."""
    return _unique(f"{name} ({len(taken)})", taken) if name in taken else name


def _map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        found: dict[str, Any] = {}
        for name, item in value.items():
            found[_unique(function(name), found)] = _map_texts(function, item)
        return found
    if isinstance(value, list):
        return [_map_texts(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def write_config(folder: Path, values: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Write `values` with `own`, which this job has written before, and return all that the file now has.

    What it would lose by that stays as `config.1.json`, or under the next number.
    """
    path, draft, both = folder / NAME, folder / f".{NAME}.partial", own | values
    data = (json.dumps(both, indent=2) + "\n").encode()
    if not _holds(path, data):
        draft.write_bytes(data)
        if path.exists() and not (own and values | own == both):
            earlier = (folder / f"config.{number}.json" for number in itertools.count(1))
            path.replace(
                next(each for each in earlier if not each.exists() or filecmp.cmp(each, path, False))
            )
        draft.replace(path)
    return both


def _holds(path: Path, data: bytes) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(len(data) + 1) == data
    return False
