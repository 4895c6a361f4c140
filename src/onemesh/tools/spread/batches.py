"""Shard the batches that every rank has made whole, and tell the Run when a new batch begins."""

import os
import threading
from typing import Any

import torch
from torch import nn

from onemesh._torch.patches import Original, Patches
from onemesh._util import pytree
from onemesh._util.seeds import key, now_and_then
from onemesh.job.comm.agreement import require_same
from onemesh.step.current.batch import Batch
from onemesh.step.current.current_batch import Holder
from onemesh.step.current.step import Step
from onemesh.step.data.digest import digest
from onemesh.step.data.split import new_batch
from onemesh.tensor import leaves, redistribute
from onemesh.tensor.context import context
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.sharded import Sharded, is_sharded
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.signals import signals

Tensor = torch.Tensor


class Batches:
    """The current batch of a script that has no `run.loader` or `run.split` to say which that is.

    Attributes:
        begun: Whether a batch has begun or a model was called. That is at the same line for any world size.
        loaded: Whether a DataLoader has given a batch.
    """

    def __init__(self, step: Step, patches: Patches) -> None:
        self._step, self._holder, self._count, self._cuts = step, Holder("loop"), 0, 0
        self._thread = threading.get_ident()
        self.begun, self.loaded = False, False
        step.keys.switch = lambda old, new: None  # type: ignore[method-assign]  # the generator is the script's
        step.events.optimizer_stepped.listen(lambda _: self.expect({}))
        os.register_at_fork(after_in_child=lambda: self.expect({}))
        patches.wrap(Sharded, "__repr__", self._repr)

    def on_all_ranks(self) -> bool:
        """Whether all ranks run this code at this point: no other thread or process, and no data set."""
        apart = self._step.current.reading or callers.thread.local or callers.state.forked
        return threading.get_ident() == self._thread and not apart

    def begin(self, rows: int) -> Batch:
        """Make a new batch the current one."""
        signals.take_at_step()
        self._count, self.begun = self._count + 1, True
        batch = new_batch(self._step, rows, key("batch", self._count, rows))
        batch.sizes = context.sizes
        self._step.current.give(self._holder, batch)
        return batch

    @staticmethod
    def expect(sizes: dict[int, Any]) -> None:
        """Have factories such as `torch.zeros(rows, d)` shard the dims of these sizes."""
        context.sizes = sizes

    def cut(self, data: Any, rows: Owners) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """Shard the whole tensors of a pytree that have `rows` on dim 0. Also returns each (whole, shard)."""
        axis, placement = self._step.rows_axis, Placement(0, rows)
        wholes = {id(x): x for x in pytree.tensors(data) if _is_whole(x) and len(x) == rows.size}
        if axis.size == 1 or not wholes:
            return data, []
        self._compare(list(wholes.values()))
        for x in wholes.values():
            if x.requires_grad:
                leaves.note(redistribute.resolve(x))
        new = {name: redistribute.shard(x, axis, placement) for name, x in wholes.items()}
        return _replaced(data, new), [(wholes[name], x) for name, x in new.items()]

    def _compare(self, tensors: list[Tensor]) -> None:
        """Now and then, check that all ranks have made the same batch."""
        self._cuts += 1
        if now_and_then(self._cuts):  # a GPU's sums may differ in their last bits
            exact = [x for x in tensors if x.is_cpu or not x.is_floating_point()]
            found = f"{list(tensors[0].shape)} with checksum {digest(exact)}"
            everyones = self._step.mesh.job.exchange(found, "a batch")
            require_same(everyones, "have the same batch, but it is", None)

    def _repr(self, original: Original, x: Tensor, **options: Any) -> str:
        """All ranks run the script's `print`, so they can gather a tensor and show what one device would."""
        if is_sharded(x) and self.on_all_ranks():
            return as_text(redistribute.whole(x.detach()), x)
        return str(original(x, **options))


def as_text(values: Tensor, x: Tensor) -> str:
    """The `repr` that `x` has on one device, from its gathered `values`."""
    if x.grad_fn is not None:
        return f"{repr(values)[:-1]}, grad_fn=<{x.grad_fn.name().rpartition('::')[2]}>)"
    if isinstance(x, nn.Parameter):
        return repr(nn.Parameter(values, x.requires_grad))
    return repr(values.requires_grad_(x.requires_grad))


def rows_of(data: Any) -> int:
    """The length of the first whole tensor, or 0."""
    return next((len(x) for x in pytree.tensors(data) if _is_whole(x)), 0)


def _is_whole(x: Tensor) -> bool:
    """Whether it is a plain tensor with rows. A subclass would lose its type."""
    if type(x) not in (Tensor, Sharded) or is_sharded(x):
        return False
    return x.ndim > 0 and x.layout == torch.strided and not (x.is_nested or x.is_meta or x.is_quantized)


def _replaced(node: Any, new: dict[int, Tensor]) -> Any:
    """Replace tensors by id. Containers without any stay the same objects, since a model may fill a cache."""
    members = None if isinstance(node, nn.utils.rnn.PackedSequence) else pytree.children(node)
    if members is None:
        return new.get(id(node), node)
    changed = {name: _replaced(member, new) for name, member in members.items()}
    return node if all(changed[name] is members[name] for name in members) else pytree.rebuild(node, changed)
