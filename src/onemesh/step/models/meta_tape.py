"""Record the operators that run on `meta` tensors, and run them again on a device for their values.

The record is kept by storage, so a write through `.data`, a view or a tied name counts like any other.
"""

import collections
import contextlib
import dataclasses
import enum
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from onemesh._torch import dispatch, wrappers
from onemesh._util.strides import is_expanded
from onemesh.job.devices import Device
from onemesh.step.models import operators
from onemesh.tensor.sharded import tensors_in

_ALLOCATE = operators.names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_READ_NO_SELF = operators.names("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_empty_strided
    new_zeros new_ones new_full
""")
_OVERWRITE_SELF = operators.names("copy fill zero normal uniform random bernoulli exponential log_normal")
_COPY = operators.names("clone _to_copy")
_LARGEST_SNAPSHOT = 1 << 24  # bytes; accelerate moves every new weight of a model from the CPU to `meta`
_UNSET_BYTE = 0xA5


class Status(enum.Enum):
    """What the tape knows of a meta tensor's values."""

    KNOWN = enum.auto()
    EMPTY = enum.auto()  # as from `torch.empty`
    UNSEEN = enum.auto()  # made before the tape began
    LOST = enum.auto()  # computed from unseen values


@dataclasses.dataclass(eq=False)
class _Memory:
    """A storage, with the last call that wrote to it, and the number of the first that it goes back to."""

    born: int
    nbytes: int = 0
    last: "_Call | None" = None


@dataclasses.dataclass(frozen=True)
class _View:
    memory: _Memory
    dtype: torch.dtype
    layout: tuple[tuple[int, ...], tuple[int, ...], int]  # for `as_strided`


@dataclasses.dataclass(eq=False)
class _Call:
    number: int
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    needs: "list[_Call]"
    status: Status
    default_dtype: torch.dtype
    results: list[_View | None] = dataclasses.field(default_factory=list)
    stream: "_Stream | None" = None
    state: torch.Tensor | None = None  # of the generator, when the draw was first made


class _Stream:
    """The draws from one generator under one seed. Nothing is drawn on `meta`, so they wait here."""

    def __init__(self, generator: torch.Generator | None, device: Device) -> None:
        self.generator, self._device = generator, device
        self.pending: collections.deque[_Call] = collections.deque()
        self._state = self._get()

    def _get(self) -> torch.Tensor:
        state: torch.Tensor = (
            self._device.state_dict()["rng"] if self.generator is None else self.generator.get_state()
        )
        return state

    def _set(self, state: torch.Tensor) -> None:
        if self.generator is None:
            self._device.load_state_dict({"rng": state})
        else:
            self.generator.set_state(state)

    @contextlib.contextmanager
    def drawing(self, call: _Call, is_current: bool) -> Iterator[None]:
        """A draw moves the script's generator on once, and only if that was not seeded again meanwhile."""
        present, first = self._get(), call.state is None
        if call.state is None:
            self.pending.remove(call)
            call.state = present if is_current else self._state
        self._set(call.state)
        yield
        if first:
            self._state = self._get()
        if not (first and is_current):
            self._set(present)


class Tape:
    """What was done to meta tensors, for as long as they live."""

    def __init__(self, device: Device) -> None:
        self._device, self._numbers = device, itertools.count()
        self._memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()
        self._streams: dict[tuple[torch.Generator | None, int], _Stream] = {}
        self._since = 0

    def clear(self) -> None:
        self._memories.clear()
        self._streams.clear()

    def seeded(self, seed: int) -> None:
        """The default generator starts again."""
        self._streams.pop((None, seed), None)

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and note it if it gives values to a meta tensor."""
        result, about = op(*args, **kwargs), dispatch.describe(op)
        if about.view:
            return result
        named = dict(zip(about.arguments, args, strict=False)) | kwargs
        written = list(tensors_in([named.get(name) for name in about.written]))
        results = list(tensors_in(result))
        if not any(map(_is_meta, [*written, *results])):
            return result
        if about.name in _COPY and _is_meta(args[0]) and self.status(args[0]) is Status.UNSEEN:
            return result
        blind = about.name in _READ_NO_SELF or (about.name in _OVERWRITE_SELF and about.written == ("self",))
        unread = "out" if about.written == ("out",) else "self" if blind else None
        if written and not all(map(_fills_storage, written)):
            unread = None
        read = list(tensors_in([value for name, value in named.items() if name != unread]))
        call = self._add(op, args, kwargs, read, [*written, *results], moves=about.name == "_to_copy")
        if about.name in _ALLOCATE or (about.name in _COPY and self.status(args[0]) is Status.EMPTY):
            call.status = Status.EMPTY
        fresh = [_is_meta(x) and not any(x is each for each in written) for x in results]
        call.results = [self._view(x) if new else None for x, new in zip(results, fresh, strict=True)]
        if about.draws:
            self._queue(call, named.get("generator"))
        return result

    def record_init(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """Note a function that would have filled `arguments["tensor"]`."""
        tensor = arguments["tensor"]
        call = self._add(function, (), arguments, [] if _fills_storage(tensor) else [tensor], [tensor])
        self._queue(call, arguments.get("generator"))

    def forget(self, tensor: torch.Tensor) -> None:
        """Take a tensor to be empty."""
        self._add(lambda: None, (), {}, [], [tensor]).status = Status.EMPTY

    def status(self, tensor: torch.Tensor) -> Status:
        memory = self._memories.get(tensor.untyped_storage()) if _is_meta(tensor) else None
        return memory.last.status if memory and memory.last else Status.UNSEEN

    def begin(self, tensors: Iterable[torch.Tensor]) -> None:
        """These are about to be replayed. Draws from before the first of them are another model's."""
        self._since = min((self._view(x).memory.born for x in tensors if _is_meta(x)), default=0)

    @torch.no_grad()
    def replay(self, tensor: torch.Tensor) -> tuple[torch.Tensor, bool]:
        """A known tensor's values, and whether some of them may come from `torch.empty`."""
        view = self._view(tensor)
        assert view.memory.last is not None
        calls = _history(view.memory.last)
        buffers: dict[_Memory, torch.Tensor] = {}
        for call in calls:
            self._run(call, buffers)
        values = self._tensor(view, buffers)
        doubtful = any(call.status is Status.EMPTY for call in calls)
        return values if _fills_storage(tensor) else values.clone(), doubtful

    def _add(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        read: list[torch.Tensor],
        written: list[torch.Tensor],
        moves: bool = False,
    ) -> _Call:
        def kept(x: torch.Tensor) -> Any:
            if x.is_meta:
                return self._view(x) if _is_meta(x) else None
            return x.detach() if moves and x.nbytes > _LARGEST_SNAPSHOT else x.detach().clone()

        sources = [self._view(x).memory for x in read if _is_meta(x)]
        needs = [memory.last for memory in sources if memory.last]
        lost = len(needs) < sum(x.is_meta for x in read) or any(call.status is Status.LOST for call in needs)
        arguments = wrappers.map_only(torch.Tensor, kept, (args, kwargs))
        status = Status.LOST if lost else Status.KNOWN
        call = _Call(next(self._numbers), function, arguments, needs, status, torch.get_default_dtype())
        for memory in (self._view(x).memory for x in written if _is_meta(x)):
            memory.last, memory.born = call, min(each.born for each in (memory, *sources))
        return call

    def _view(self, tensor: torch.Tensor) -> _View:
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(storage)) is None:
            memory = self._memories[storage] = _Memory(next(self._numbers) - 1)
        memory.nbytes = max(memory.nbytes, storage.nbytes())
        return _View(
            memory, tensor.dtype, (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        )

    def _queue(self, call: _Call, generator: torch.Generator | None) -> None:
        name = _name(generator)
        if call.status is not Status.LOST:
            call.stream = self._streams[name] = self._streams.get(name) or _Stream(generator, self._device)
            call.stream.pending.append(call)

    def _run(self, call: _Call, buffers: dict[_Memory, torch.Tensor]) -> None:
        with contextlib.ExitStack() as stack:
            if stream := call.stream:
                self._catch_up(stream, call)
                stack.enter_context(
                    stream.drawing(call, self._streams.get(_name(stream.generator)) is stream)
                )
            if call.status is Status.EMPTY:  # `_tensor` makes such memory where it is first used
                return
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(call.default_dtype)
            results = self._call(call, buffers)
        for view, result in zip(call.results, results, strict=False):
            if view is not None:
                self._tensor(view, buffers).copy_(result)

    def _catch_up(self, stream: _Stream, call: _Call) -> None:
        """Make the draws that came first, overwritten ones too, since each moves the generator on."""
        if call.state is not None:
            return
        for earlier in list(itertools.takewhile(lambda each: each is not call, stream.pending)):
            if earlier.state is None and earlier.number >= self._since:
                scratch: dict[_Memory, torch.Tensor] = {}
                for each in _history(earlier):
                    self._run(each, scratch)

    def _call(self, call: _Call, buffers: dict[_Memory, torch.Tensor]) -> list[torch.Tensor]:
        own = call.stream.generator if call.stream else None
        device, used = self._device.device if own is None else own.device, []

        def real(value: Any) -> Any:
            if isinstance(value, torch.device):
                return device
            if isinstance(value, torch.Tensor):
                return value.to(device)
            used.append((home := self._tensor(value, buffers), home.to(device)))
            return used[-1][1]

        args, kwargs = wrappers.map_only((_View, torch.Tensor, torch.device), real, call.arguments)
        with torch.autocast(device.type, enabled=False):
            result = call.function(*args, **kwargs)
        for home, moved in used:  # a generator on the CPU draws there
            if moved is not home and not is_expanded(home):
                home.copy_(moved)
        return list(tensors_in(result))

    def _tensor(self, view: _View, buffers: dict[_Memory, torch.Tensor]) -> torch.Tensor:
        if view.memory not in buffers:
            length = view.memory.nbytes // view.dtype.itemsize
            buffers[view.memory] = unset(torch.empty(length, dtype=view.dtype, device=self._device.device))
        flat = buffers[view.memory]
        return (flat if flat.dtype == view.dtype else flat.view(view.dtype)).as_strided(*view.layout)


def unset(tensor: torch.Tensor) -> torch.Tensor:
    """Fill a tensor with a value that no initialisation gives."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(math.nan)
    if tensor.element_size() > 1:
        return tensor.fill_(torch.iinfo(tensor.dtype).min)
    tensor.view(torch.uint8).fill_(_UNSET_BYTE)
    return tensor


def is_unset(tensor: torch.Tensor) -> bool:
    """Whether some of that value is left."""
    if tensor.is_meta or not tensor.numel():
        return tensor.is_meta
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    if tensor.element_size() > 1:
        return bool((tensor == torch.iinfo(tensor.dtype).min).any())
    marked = tensor.view(torch.uint8) == _UNSET_BYTE
    return bool(marked.any() if tensor.dtype == torch.bool else marked.all())


def _history(last: _Call) -> list[_Call]:
    """The calls that `last` depends on, and itself, in their order."""
    found, todo = {last}, [last]
    while todo:
        new = set(todo.pop().needs) - found
        found |= new
        todo += new
    return sorted(found, key=lambda call: call.number)


def _name(generator: torch.Generator | None) -> tuple[torch.Generator | None, int]:
    return generator, (generator or torch.default_generator).initial_seed()


def _is_meta(x: torch.Tensor) -> bool:
    """Whether it is a meta tensor that its storage and strides describe."""
    return (
        x.is_meta and x.layout == torch.strided and dispatch.is_plain(x) and not (x.is_conj() or x.is_neg())
    )


def _fills_storage(x: torch.Tensor) -> bool:
    return _is_meta(x) and x.nbytes == x.untyped_storage().nbytes() and not is_expanded(x)
