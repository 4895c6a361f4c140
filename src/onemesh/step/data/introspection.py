"""Walk the objects that a script's data set, sampler or collate function holds.

That finds its sharded tensors and its generators, which must be seeded, and shows whether it has changed.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset

from onemesh._util import pytree
from onemesh._util.callsite import is_library
from onemesh._util.seeds import key, now_and_then
from onemesh.step.current import generators
from onemesh.step.data.digest import digest, probes
from onemesh.tensor.redistribute import whole
from onemesh.tensor.sharded import is_sharded, rebind

T = TypeVar("T")

_MOST_OBJECTS, _MOST_MEMBERS, _QUICK_TO_SEARCH, _MOST_TRIES = 2000, 64, 200, 16
_PLAIN = (int, float, str, bytes, type(None), np.generic)
_CLOSED = (*_PLAIN, torch.Tensor, np.ndarray, range, type, ModuleType)


def reach(root: Any, name: str, code: bool, without: Iterable[Any] = ()) -> Iterator[tuple[str, Any]]:
    """Some thousand of the things that `root` holds, nearest first, each with its path.

    A path reads as `dataset.transforms[0].rng`. Of a long container it visits only some members. With `code`
    it looks for generators: it also follows the names that functions use, and passes over plain values.
    """
    # The objects are kept, or a temporary's id would stand for the next one too.
    seen, todo = {id(thing): thing for thing in (root, *without)}, collections.deque([(name, root)])
    most = _MOST_OBJECTS
    while todo:
        path, thing = todo.popleft()
        yield path, thing
        most += _MOST_MEMBERS * isinstance(thing, Dataset)
        if isinstance(thing, _CLOSED) or generators.is_own(thing) or len(seen) > most:
            continue
        members = _members(path, thing, few=code)
        for inner, member in itertools.chain(members, _used_by_code(path, thing)) if code else members:
            if isinstance(member, _PLAIN):
                if not code:
                    yield inner, member
            elif id(member) not in seen:
                seen[id(member)] = member
                todo.append((inner, member))


def _members(path: str, thing: Any, few: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, list | tuple | collections.deque | dict) and thing:
        count = 2 if few and len(thing) > _MOST_MEMBERS else _MOST_MEMBERS
        if isinstance(thing, dict):
            yield from ((f"{path}[{k!r}]", v) for k, v in list(itertools.islice(thing.items(), count)))
        else:
            count = len(thing) if few and isinstance(thing[0], (Dataset, *generators.OWN)) else count
            yield from ((f"{path}[{index}]", thing[index]) for index in probes(len(thing), count))
    yield from ((f"{path}.{name}", member) for name, member in list(getattr(thing, "__dict__", {}).items()))


def _used_by_code(path: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """The methods and slots of an object, or the globals, defaults and closure of a function."""
    if isinstance(thing, functools.partial):
        yield from ((path, part) for part in (thing.func, thing.args, thing.keywords))
    elif isinstance(thing, MethodType | BuiltinMethodType):
        yield path, thing.__self__
    elif not isinstance(thing, FunctionType):
        for kind in type(thing).__mro__:
            if kind.__module__.partition(".")[0] not in ("builtins", "torch", "typing", "collections"):
                for name, member in vars(kind).items():
                    if isinstance(member, FunctionType) or generators.is_own(member):
                        yield f"{kind.__name__}.{name}", member
                    elif isinstance(member, MemberDescriptorType):  # a slot
                        yield f"{path}.{name}", getattr(thing, name, None)
    elif not is_library(thing.__code__.co_filename):
        inner = [one for one in thing.__code__.co_consts if hasattr(one, "co_names")]
        names = [name for one in (thing.__code__, *inner) for name in one.co_names]
        for name, value in ((name, thing.__globals__[name]) for name in names if name in thing.__globals__):
            yield name, value
            if isinstance(value, ModuleType | type):
                held = vars(value)
                yield from ((f"{name}.{n}", held[n]) for n in names if generators.is_own(held.get(n)))
        yield f"the defaults of {thing.__name__}", (thing.__defaults__, thing.__kwdefaults__)
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                yield name, cell.cell_contents


def gather_sharded(dataset: Any) -> None:
    """Make whole what a data set holds of earlier batches, such as features. A rank may need any row."""
    things = [thing for _, thing in reach(dataset, "", code=False)]
    if any(map(is_sharded, things)):
        for x in filter(is_sharded, pytree.tensors(things)):
            rebind(x, whole(x))


class Seeder:
    """Seeds the default generators, and those that `root` holds and is seen to draw from.

    One that is only copied or asked for its seed must stay as it is, as that of a Hugging Face stream must.
    Where none can be such, an `eager` seeder seeds all at once, which saves reading a batch twice.

    Attributes:
        seeded: The generators of `root` that it seeds, each with the name that keys its seeds.
    """

    def __init__(self, root: Any, name: str, eager: bool = False) -> None:
        self._root, self._name, self._eager = root, name, eager
        self._found: dict[str, Any] | None = None  # the generators by path, after the last `read`
        self._reads = self._searched = 0
        self._drawing, self._remade = set[str](), set[str]()
        self.seeded: list[tuple[Any, str]] = []

    def __call__(self, seed: int) -> None:
        generators.seed_host(seed)
        for generator, name in self.seeded:
            generators.seed_own(generator, key(seed, name))

    def read(self, work: Callable[[], T], again: Callable[[], T] | None = None, anew: bool = False) -> T:
        """Do `work`, which calls this seeder, and put all generators back.

        If it has drawn from a generator that was not seeded, such as one that it made, it is done `again`.
        A large root is searched only now and then, or when told to be `anew`.
        """
        found, self._reads = self._found, self._reads + 1
        searches = anew or found is None or self._searched <= _QUICK_TO_SEARCH or now_and_then(self._reads)
        for _ in range(_MOST_TRIES):
            if found is None or anew or (searches and found):  # if it holds none, the search below will do
                found = self._search()
            states = [generators.own_state(one) for one in found.values()]
            before = {path: generators.own_fingerprint(one) for path, one in found.items()}
            self._drawing.update(before if self._eager else ())
            # Those that are in one state stay so, as the generators of an image and of its mask must.
            names = {state: path for path, state in reversed(before.items())}
            self.seeded = [(found[path], names[before[path]]) for path in before if path in self._drawing]
            try:
                with generators.set_aside():
                    result = work()
                after = self._found = self._search() if searches else found
                moved = {at for at, one in after.items() if generators.own_fingerprint(one) != before.get(at)}
            finally:
                for one, state in zip(found.values(), states, strict=True):
                    generators.set_own_state(one, state)
            # One may be made anew in each process, as those of Hugging Face's collators are, or in each call.
            remade = {path for path, one in after.items() if one is not found.get(path, one)}
            if moved <= self._drawing and remade <= self._remade:
                break
            self._drawing, self._remade = self._drawing | moved, self._remade | remade
            found, work = after, again or work
        return result

    def _search(self) -> dict[str, Any]:
        things = list(reach(self._root, self._name, code=True))
        self._searched = len(things)
        return {path: one for path, one in things if generators.is_own(one)}


def fingerprint(things: Iterable[tuple[str, Any]]) -> int:
    """A hash of what `reach` has found, which is alike in all processes."""
    parts: list[object] = []
    for _, thing in things:
        if isinstance(thing, _PLAIN):
            parts.append(thing)
        elif isinstance(thing, torch.Tensor | np.ndarray):
            flat = thing.reshape(-1)
            parts.append(digest(flat[probes(len(flat), 4096)]))
        elif generators.is_own(thing):
            parts.append(generators.own_fingerprint(thing))
        elif isinstance(thing, list | tuple | dict | set | collections.deque):
            parts.append(len(thing))
    return key(*parts)
