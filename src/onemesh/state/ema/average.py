"""The averages, and how they follow a model that is moved or sharded."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial

from onemesh._torch import local_parts
from onemesh._torch.local_parts import local
from onemesh._torch.module_state import ChangeDetector, persistent_tensors, plain_names
from onemesh._util import pytree
from onemesh._util.wording import listing
from onemesh.errors import InvalidArgumentError, ShapeMismatchError, UnimplementedError, require_integer
from onemesh.state.ema.assign import assign, layout
from onemesh.state.ema.flat import is_small, steps
from onemesh.tensor.sharded import Sharded

_applied_now: list["EMA"] = []
_unused: "weakref.WeakSet[EMA]" = weakref.WeakSet()  # neither updated nor loaded


class EMA:
    """An exponential moving average of a model's weights, starting from those that it has now.

    Averages are float32 or wider, and follow the model when it is moved or sharded. Each rank averages the
    shards that it holds. Floating-point buffers are averaged too; other buffers are copied. If the Run loads
    other weights into the model before the first `update`, the averages start from those.

    Args:
        model: The model that is being trained.
        decay: An update is `average += (1 - decay) * (weights - average)`.
        warmup: Update t, counted from 1, uses `min(decay, (1 + t) / (10 + t))`.
        every: Only every `every`-th call of `update` makes an update.
        device: Where to keep the averages, such as `"cpu"`. By default, next to the weights.

    Example:
        ```python
        ema = om.EMA(model, decay=0.999)
        for x, y in data:
            ...
            opt.step()
            ema.update()
        with ema.applied():
            evaluate(model)
        ```
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.999,
        *,
        warmup: bool = False,
        every: int = 1,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidArgumentError(f"EMA needs a torch.nn.Module, but got a {type(model).__name__}")
        if not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise InvalidArgumentError(f"decay must be between 0 and 1, but is {decay!r}")
        every = require_integer("every", every, 1)
        try:
            self.device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError):
            raise InvalidArgumentError(f"device must be a device such as 'cpu', but is {device!r}") from None
        self.model, self.decay, self.warmup, self.every = model, decay, warmup, every
        self._calls = self._updates = 0
        self._averages: dict[str, torch.Tensor] = {}
        self._layouts: list[Any] = []
        self._watch: ChangeDetector | None = None
        self._bind()
        _unused.add(self)

    @torch.no_grad()
    def update(self) -> None:
        """Move the averages towards the weights. Call it after each optimizer step."""
        self._refuse_while_applied("update")
        _unused.discard(self)
        self._calls += 1
        if self._calls % self.every:
            return
        self._follow_model()
        self._updates += 1
        t = self._updates
        weight = 1 - (min(self.decay, (1 + t) / (10 + t)) if self.warmup else self.decay)
        for step in self._steps:
            step(weight)

    @contextlib.contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Inside this block the model holds the averaged weights; after it, its own again, bit for bit."""
        self._refuse_while_applied("applied")
        self._follow_model()
        kept = {}
        for name, weight in self._weights.items():
            kept[name] = local_parts.empty_like(weight, weight.dtype, local(self._averages[name]).device)
            assign(kept[name], weight)
        _applied_now.append(self)
        try:
            for name, weight in self._weights.items():
                assign(weight, self._averages[name])
            yield self.model
        finally:
            _applied_now.remove(self)
            self._follow_model()
            for name, weight in self._weights.items():
                assign(weight, kept[name])

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite the weights of `model`: the one that is averaged, or another like it in any layout."""
        refuse_averaged("ema.copy_to", model)
        self._follow_model()
        _reshard(model.modules())
        targets = _named(model)
        averages = self._under_all_names(self._averages)
        _require_alike(averages, targets, "the model")
        for name, target in targets.items():
            assign(target, averages[name])

    def state_dict(self, *, trainable_only: bool = False) -> dict[str, Any]:
        """The averages by name, sharded like the weights, and the counts of calls and updates.

        Args:
            trainable_only: Leave out the averages of frozen parameters.
        """
        self._follow_model()
        weights = self._under_all_names(self._weights).items() if trainable_only else ()
        frozen = {name: None for name, w in weights if isinstance(w, nn.Parameter) and not w.requires_grad}
        averages = self._under_all_names(self._averages)
        return {
            "averages": {name: average for name, average in averages.items() if name not in frozen},
            "left_out": list(frozen),
            "calls": self._calls,
            "updates": self._updates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, from any layout. Averages left out become the weights."""
        self._refuse_while_applied("load_state_dict")
        if absent := sorted({"averages", "left_out", "calls", "updates"} - set(state)):
            raise InvalidArgumentError(f"expected the state dict of an EMA, but this one lacks {absent}")
        self._follow_model()
        weights = self._under_all_names(self._weights)
        sources = {name: weights[name] for name in state["left_out"] if name in weights} | state["averages"]
        _require_alike(weights, sources, "the state dict")
        for name, average in self._averages.items():
            assign(average, sources[name])
        self._calls, self._updates = state["calls"], state["updates"]
        _unused.discard(self)

    def __getstate__(self) -> dict[str, Any]:
        # Views of dicts cannot be copied, and copied views of a buffer may come apart: a copy binds anew.
        return self.__dict__ | {"_watch": None, "_layouts": [], "_steps": []}

    def _under_all_names(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`_weights` and `_averages` have tied tensors only under their first name. This adds the others."""
        return {name: tensors[first] for name, first in self._firsts.items()}

    def _refuse_while_applied(self, method: str) -> None:
        if self in _applied_now:
            raise InvalidArgumentError(f"`ema.{method}` cannot be called inside `ema.applied()`")

    def _follow_model(self) -> None:
        """Bind anew if the model was moved, sharded or changed. The check takes microseconds."""
        _reshard(self._sharded)
        if self._watch is None or self._watch.changed() or self._addresses() != self._seen:
            self._bind()

    def _addresses(self) -> list[Any]:
        weights = self._with_memory
        if self._is_global:  # an empty shard has no address that could change
            return [(local(weight).data_ptr(), layout(weight)) for weight in weights]
        return list(map(torch.Tensor.data_ptr, weights))

    @torch.no_grad()
    def _bind(self) -> None:
        """Find the model's weights, lay the averages out like them, and prepare the calls of an update."""
        self._sharded = [module for module in self.model.modules() if isinstance(module, FSDPModule)]
        _reshard(self._sharded)
        named = _named(self.model)
        for name, weight in named.items():
            _require_averageable(name, weight)
        old = named
        if self._averages:
            old = self._under_all_names(self._averages)
            _require_alike(old, named, "the model now")
        firsts: dict[int, str] = {}
        self._firsts: dict[str, str] = {name: firsts.setdefault(id(w), name) for name, w in named.items()}
        self._weights = {name: named[name] for name in firsts.values()}
        layouts = [(name, w.dtype, local(w).device, layout(w)) for name, w in self._weights.items()]
        if layouts != self._layouts:
            self._allocate(old)
            self._layouts = layouts
        self._steps = [
            step
            for flat, names in self._flats
            for step in steps(flat, [local(self._weights[name]) for name in names])
        ]
        self._watch = ChangeDetector(self.model)
        self._is_global = any(isinstance(weight, DTensor) for weight in self._weights.values())
        self._with_memory = [weight for weight in self._weights.values() if type(weight) is not Sharded]
        self._seen: list[Any] = self._addresses()

    def _allocate(self, values: Mapping[str, torch.Tensor]) -> None:
        """One flat buffer for each device and dtype of the weights, starting from `values`."""
        groups: dict[tuple[torch.device, torch.dtype, bool], list[str]] = {}
        for name, weight in self._weights.items():
            groups.setdefault((local(weight).device, weight.dtype, is_small(local(weight))), []).append(name)
        averages, flats = {}, []
        for (device, dtype, _), names in groups.items():
            wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
            sizes = [local(self._weights[name]).numel() for name in names]
            with torch.inference_mode(False):  # the model may first be seen to have moved during evaluation
                flat = torch.empty(sum(sizes), dtype=wide, device=self.device or device)
                for name, part in zip(names, flat.split(sizes), strict=True):
                    weight = self._weights[name]
                    averages[name] = local_parts.around(part.view(local(weight).shape), weight)
            flats.append((flat, names))
        for name in self._weights:
            assign(averages[name], values[name])
        self._averages, self._flats = averages, flats


def refuse_averaged(call: str, state: Any) -> None:
    """Raise if `state` holds weights that `applied` has replaced by averages, and will put back."""
    if not _applied_now:
        return
    averaged = {key for ema in _applied_now for key in _identities(ema.model)}
    if any(key in averaged for _, leaf in pytree.leaves(state) for key in _identities(leaf)):
        raise InvalidArgumentError(
            f"`{call}` cannot be called on a model inside `ema.applied()`: the model holds the averages, "
            "and gets its own weights back when the block ends",
            hint="move the call out of the block; inside it, `run.save_weights` exports the averages",
        )


def follow_load(models: Iterable[nn.Module]) -> None:
    """Let the EMAs that have not begun start from the weights that were just loaded into these."""
    loaded = {key for model in models for key in _identities(model)} if _unused else set()
    for ema in list(_unused):
        if not loaded.isdisjoint(_identities(ema.model)):
            ema._follow_model()
            for name, average in ema._averages.items():
                assign(average, ema._weights[name])


def _identities(value: Any) -> Iterator[tuple[str, int]]:
    """Keys by which to recognise a model's weights. Its modules count too: FSDP swaps their parameters."""
    if isinstance(value, nn.Module):
        for module in value.modules():
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                yield "module", id(module)
                yield from _identities(tensor)
    elif isinstance(value, nn.Parameter):
        yield "tensor", id(value)
    if isinstance(value, torch.Tensor) and type(value) is not Sharded and not nn.parameter.is_lazy(value):
        mine = local(value)
        if mine.layout == torch.strided and mine.numel() and mine.data_ptr():
            yield "memory", mine.data_ptr()


def _named(model: nn.Module) -> dict[str, torch.Tensor]:
    tensors = persistent_tensors(model)
    return dict(zip(plain_names(tensors), tensors.values(), strict=True))


def _reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward pass FSDP may still hold gathered weights, and would use them again unchanged."""
    for module in modules:
        if isinstance(module, FSDPModule):
            module.reshard()


def _require_averageable(name: str, weight: torch.Tensor) -> None:
    if nn.parameter.is_lazy(weight) or local(weight).is_meta:
        raise InvalidArgumentError(
            f"EMA starts from the model's weights, but {name!r} has no values yet",
            hint="make the EMA after `run.model`, `run.load_weights` or a lazy module's first forward pass",
        )
    placements = weight.placements if isinstance(weight, DTensor) else ()
    nonlinear = any(isinstance(each, Partial) and each.reduce_op not in ("sum", "avg") for each in placements)
    if nonlinear or weight.layout != torch.strided:
        raise UnimplementedError(f"EMA cannot average {name!r}, which is {placements or weight.layout}")


def _require_alike(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor], other: str) -> None:
    lines = [f"{name!r} is only in the EMA" for name in ours if name not in theirs]
    for name, tensor in theirs.items():
        if name not in ours:
            lines.append(f"{name!r} is only in {other}")
        elif tensor.shape != ours[name].shape:
            lines.append(
                f"{name!r} has shape {tuple(tensor.shape)}, but {tuple(ours[name].shape)} in the EMA"
            )
    if lines:
        raise ShapeMismatchError(
            listing(f"the EMA and {other} differ", lines),
            hint="make the EMA once the model has all of its parameters",
        )
