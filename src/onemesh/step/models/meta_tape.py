"""Record the operators that run on `meta` tensors, so that `materialize.py` can run them again on a device.

The record is kept by storage, so a write through `.data`, a view or a tied name counts like any other.
"""

import collections
import contextlib
import dataclasses
import enum
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from onemesh._torch import compiler, dispatch_modes, meta_device, operators, wrappers
from onemesh._torch.patches import Original, Patches
from onemesh._util import callsite
from onemesh._util.strides import is_expanded
from onemesh.job.devices import Device
from onemesh.step.models.weight_functions import names
from onemesh.tensor.sharded import tensors_in

Tensor = torch.Tensor

_ALLOCATE = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_READ_NO_SELF = _ALLOCATE | names("""
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
""")
_OVERWRITE_SELF = names("copy fill zero normal uniform random bernoulli exponential log_normal")
_COPY = names("clone _to_copy")
_LARGEST_SNAPSHOT = 1 << 24  # bytes; accelerate moves every new weight of a model from the CPU to `meta`
_INITIALISED = "_is_hf_initialized"


class Status(enum.Enum):
    """What the tape knows of a meta tensor's values."""

    KNOWN = enum.auto()
    EMPTY = enum.auto()  # as from `torch.empty`
    UNSEEN = enum.auto()  # made before the tape began
    LOST = enum.auto()  # computed from unseen values


@dataclasses.dataclass(eq=False)
class Storage:
    """A meta storage, with the last call that wrote to it, and the number of the first that it depends on."""

    first: int
    nbytes: int = 0
    last: "Call | None" = None


@dataclasses.dataclass(frozen=True)
class View:
    """A meta tensor, as the tape refers to it."""

    storage: Storage
    dtype: torch.dtype
    layout: tuple[tuple[int, ...], tuple[int, ...], int]  # for `as_strided`


@dataclasses.dataclass(eq=False)
class Call:
    """One recorded call, with a `View` for each meta tensor. It `needs` the last writers of its inputs."""

    number: int
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    needs: "list[Call]"
    status: Status
    default_dtype: torch.dtype
    results: list[View | None] = dataclasses.field(default_factory=list)
    draws: "Draws | None" = None
    rng_state: Tensor | None = None  # from when the call was first replayed


class Draws:
    """The random calls on one generator under one seed. Nothing is drawn on `meta`, so they are `pending`."""

    def __init__(self, generator: torch.Generator | None, device: Device) -> None:
        self.generator, self._device = generator, device
        self.pending: collections.deque[Call] = collections.deque()
        self._state = self._get_state()

    @contextlib.contextmanager
    def replaying(self, call: Call, is_current: bool) -> Iterator[None]:
        """A draw moves the script's generator on once, and only if that was not seeded again meanwhile."""
        present, first = self._get_state(), call.rng_state is None
        if call.rng_state is None:
            self.pending.remove(call)
            call.rng_state = present if is_current else self._state
        self._set_state(call.rng_state)
        yield
        if first:
            self._state = self._get_state()
        if not (first and is_current):
            self._set_state(present)

    def _get_state(self) -> Any:
        return self._device.state_dict()["rng"] if self.generator is None else self.generator.get_state()

    def _set_state(self, state: Tensor) -> None:
        if self.generator is None:
            self._device.load_state_dict({"rng": state})
        else:
            self.generator.set_state(state)


class Tape:
    """What was done to meta tensors, for as long as they live."""

    def __init__(self, device: Device) -> None:
        self._device, self._numbers = device, itertools.count()
        self._storages: weakref.WeakKeyDictionary[Any, Storage] = weakref.WeakKeyDictionary()
        self._draws: dict[tuple[torch.Generator | None, int], Draws] = {}

    def clear(self) -> None:
        self._storages.clear()
        self._draws.clear()

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and note it if it gives values to a meta tensor."""
        result, about = op(*args, **kwargs), operators.describe(op)
        if about.view:
            return result
        named = operators.arguments(op, args, kwargs)
        written = list(tensors_in([named.get(name) for name in about.written]))
        results = list(tensors_in(result))
        if not any(map(is_recordable, [*written, *results])):
            return result
        if about.name in _COPY and is_recordable(args[0]) and self.status(args[0]) is Status.UNSEEN:
            return result
        blind = about.name in _READ_NO_SELF or (about.name in _OVERWRITE_SELF and about.written == ("self",))
        unread = "out" if about.written == ("out",) else "self" if blind else None
        if not all(map(fills_storage, written)):
            unread = None
        read = list(tensors_in([value for name, value in named.items() if name != unread]))
        call = self._add(op, args, kwargs, read, [*written, *results], moves=about.name == "_to_copy")
        if about.name in _ALLOCATE or (about.name in _COPY and self.status(args[0]) is Status.EMPTY):
            call.status = Status.EMPTY
        fresh = [is_recordable(x) and not any(x is each for each in written) for x in results]
        call.results = [self.view(x) if new else None for x, new in zip(results, fresh, strict=True)]
        if about.draws:
            self._queue(call, named.get("generator"))
        return result

    def record_init(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        """Note a function of `nn.init` that would have filled `arguments["tensor"]`."""
        tensor = arguments["tensor"]
        call = self._add(function, (), arguments, [] if fills_storage(tensor) else [tensor], [tensor])
        self._queue(call, arguments.get("generator"))

    def record_seed(self, original: Original, seed: int) -> Any:
        """Seeding is no operator, but the draws after it start again, also where the seed is the same."""
        generator = original(seed)
        self._draws.pop((None, torch.initial_seed()), None)
        return generator

    def forget(self, tensor: Tensor) -> None:
        """Take a tensor to be empty."""
        self._add(lambda: None, (), {}, [], [tensor]).status = Status.EMPTY

    def status(self, tensor: Tensor) -> Status:
        storage = self._storages.get(tensor.untyped_storage()) if is_recordable(tensor) else None
        return storage.last.status if storage and storage.last else Status.UNSEEN

    def view(self, tensor: Tensor) -> View:
        real = tensor.untyped_storage()
        if (storage := self._storages.get(real)) is None:
            storage = self._storages[real] = Storage(next(self._numbers) - 1)
        storage.nbytes = max(storage.nbytes, real.nbytes())
        return View(
            storage, tensor.dtype, (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        )

    def is_current(self, draws: Draws) -> bool:
        """Whether their generator has not been seeded since."""
        return self._draws.get(_with_seed(draws.generator)) is draws

    def _add(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        read: list[Tensor],
        written: list[Tensor],
        moves: bool = False,
    ) -> Call:
        def kept(x: Tensor) -> Any:
            if x.is_meta:
                return self.view(x) if is_recordable(x) else None
            return x.detach() if moves and x.nbytes > _LARGEST_SNAPSHOT else x.detach().clone()

        sources = [self.view(x).storage for x in read if is_recordable(x)]
        needs = [storage.last for storage in sources if storage.last]
        lost = len(needs) < sum(x.is_meta for x in read) or any(call.status is Status.LOST for call in needs)
        arguments = wrappers.map_only(Tensor, kept, (args, kwargs))
        status = Status.LOST if lost else Status.KNOWN
        call = Call(next(self._numbers), function, arguments, needs, status, torch.get_default_dtype())
        for storage in (self.view(x).storage for x in written if is_recordable(x)):
            storage.last, storage.first = call, min(each.first for each in (storage, *sources))
        return call

    def _queue(self, call: Call, generator: torch.Generator | None) -> None:
        if call.status is not Status.LOST:
            key = _with_seed(generator)
            call.draws = self._draws[key] = self._draws.get(key) or Draws(generator, self._device)
            call.draws.pending.append(call)


class Recording:
    """Runs the tape from the first sign of the `meta` device until the models are placed, or one runs.

    Meanwhile every operator of the script passes through Python, so it stops as early as it can.
    """

    def __init__(self, device: Device, patches: Patches) -> None:
        self._tape, self._thread = Tape(device), threading.get_ident()
        self._observer = dispatch_modes.Observer(self._tape.record)
        self._patches: Patches | None = None  # while it runs
        self._placing = self._wraps_transformers = False
        self._unplaced: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._initialised: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        start = compiler.uncompiled(self._start)

        def registered(module: nn.Module, name: str, tensor: Tensor | None) -> None:
            if not torch.compiler.is_dynamo_compiling() and tensor is not None and tensor.is_meta:
                start(module)

        meta_device.on_entering(patches, start)
        patches.enter_context(every_module.register_module_parameter_registration_hook(registered))
        patches.enter_context(every_module.register_module_buffer_registration_hook(registered))
        patches.callback(self._stop)

    @contextlib.contextmanager
    def placing(self) -> Iterator[Tape]:
        """The block in which a model gets its values."""
        self._observer.stop()
        self._placing = True
        try:
            yield self._tape
        finally:
            self._placing = False
            if self._patches is not None:
                self._observer.start()
        if not any(x.is_meta for module in self._unplaced for x in tensors_of(module, recurse=False)):
            self._stop()

    def _start(self, module: nn.Module | None = None) -> None:
        if self._placing or threading.get_ident() != self._thread or compiler.is_tracing():
            return
        if self._patches is None:
            if _is_loading():
                return
            self._patches = patches = Patches()
            meta_device.show_data(patches)
            meta_device.on_skipped_init(patches, self._tape.record_init)
            patches.wrap(torch, "manual_seed", self._tape.record_seed)
            patches.wrap(torch.random, "manual_seed", self._tape.record_seed)
            patches.enter_context(
                every_module.register_module_forward_pre_hook(compiler.uncompiled(self._called))
            )
            self._observer.start()
        if module is not None:
            self._unplaced.add(module)
        model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
        if model_class is not None and not self._wraps_transformers:
            self._wraps_transformers = True
            self._patches.wrap(model_class, "init_weights", self._init_weights)

    def _stop(self) -> None:
        """Writes go unseen from now on, so the tape no longer holds."""
        if self._patches is not None:
            self._observer.stop()
            self._patches.close()
            self._patches, self._wraps_transformers = None, False
            self._tape.clear()
            self._unplaced.clear()

    def _called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Stop when a model runs, unless that is to find a shape for one that is being built."""
        real = any(isinstance(x, Tensor) and not x.is_meta for x in args)
        if real and threading.get_ident() == self._thread and not (self._placing or _defaults_to_meta()):
            self._stop()

    def _init_weights(self, original: Original, model: Any) -> None:
        """transformers initialises nothing on `meta`, but `__init__` may go on from the initial values."""
        if _defaults_to_meta() and (_is_loading() or not self._initialise(model)):
            for tensor in tensors_of(model):
                self._tape.forget(tensor)
        original(model)

    def _initialise(self, model: Any) -> bool:
        # If its marks stayed, a script's own `to_empty` and `init_weights` would give no values.
        unmarked = [module for module in model.modules() if _INITIALISED not in vars(module)]
        for module in unmarked:
            vars(module)[_INITIALISED] = module in self._initialised
        try:
            model.initialize_weights()
        except Exception:  # it reads a value; `_init_weights` is then called on the device
            return False
        finally:
            self._initialised.update(unmarked)
            for module in unmarked:
                del vars(module)[_INITIALISED]
        return True


def tensors_of(module: nn.Module, recurse: bool = True) -> list[Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


def is_recordable(x: Tensor) -> bool:
    """Whether it is a meta tensor that its storage and strides describe."""
    return (
        x.is_meta
        and x.layout == torch.strided
        and dispatch_modes.is_plain(x)
        and not (x.is_conj() or x.is_neg())
    )


def fills_storage(x: Tensor) -> bool:
    return is_recordable(x) and x.nbytes == x.untyped_storage().nbytes() and not is_expanded(x)


def _with_seed(generator: torch.Generator | None) -> tuple[torch.Generator | None, int]:
    return generator, (generator or torch.default_generator).initial_seed()


def _defaults_to_meta() -> bool:
    return torch.empty(0).is_meta


def _is_loading() -> bool:
    """`from_pretrained` builds on `meta` too, and fills the model itself."""
    return any(
        frame.f_code.co_name == "from_pretrained" and frame.f_globals["__name__"].startswith("transformers.")
        for frame in callsite.frames()
    )
