"""Cut what the script has made whole, and keep the Run told of its batches."""

import os
import threading
from typing import Any

import torch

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
from onemesh.tools.spread import once
from onemesh.tools.spread.once import callers

Tensor = torch.Tensor


class Batches:
    """The batches of a script that has not said which they are.

    Attributes:
        begun: Whether there has been one, or a call of a model. It is so at one line on any ranks.
        loaded: Whether a DataLoader has given one.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._holder, self._count, self._cuts = step, Holder("loop"), 0, 0
        self._thread = threading.get_ident()
        self.begun, self.loaded = False, False
        step.keys.switch = lambda old, new: None  # type: ignore[method-assign]
        step.events.optimizer_stepped.listen(lambda _: self.expect({}))
        os.register_at_fork(after_in_child=lambda: self.expect({}))

    def on_all_ranks(self) -> bool:
        """Whether all ranks run this code at this point: no other thread or process, and no data set."""
        apart = self._step.current.reading or callers.thread.own or callers.state.forked
        return threading.get_ident() == self._thread and not apart

    def begin(self, rows: int) -> Batch:
        """Make a new batch the current one."""
        once.take_signals()
        self._count, self.begun = self._count + 1, True
        batch = new_batch(self._step, rows, key("batch", self._count, rows))
        batch.sizes = context.sizes
        self._step.current.give(self._holder, batch)
        return batch

    @staticmethod
    def expect(sizes: dict[int, Any]) -> None:
        """Have new tensors of these sizes made in shards."""
        context.sizes = sizes

    def cut(self, data: Any, rows: Owners) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """`data` with each whole tensor sharded that has these rows on dim 0; and those, old and new."""
        axis, placement = self._step.rows_axis, Placement(0, rows)
        wholes = {id(x): x for x in pytree.tensors(data) if _is_whole(x) and len(x) == rows.size}
        if axis.size == 1 or not wholes:
            return data, []
        self._compare(list(wholes.values()))
        for x in wholes.values():
            if x.requires_grad:
                leaves.note(redistribute.settle(x))
        new = {name: redistribute.shard(x, axis, placement) for name, x in wholes.items()}
        return _replaced(data, new), [(wholes[name], x) for name, x in new.items()]

    def _compare(self, tensors: list[Tensor]) -> None:
        self._cuts += 1
        if now_and_then(self._cuts):  # a GPU's sums may differ in their last bits
            exact = [x for x in tensors if x.is_cpu or not x.is_floating_point()]
            found = f"{list(tensors[0].shape)} with checksum {digest(exact)}"
            require_same(
                self._step.mesh.job.exchange(found, "a batch"), "have the same batch, but it is", None
            )


def rows_of(data: Any) -> int:
    """The length of the first whole tensor, or 0."""
    lengths = [len(x) for x in pytree.tensors(data) if _is_whole(x)]
    return lengths[0] if lengths else 0


def _is_whole(x: Tensor) -> bool:
    """Whether it is a plain tensor with rows. A subclass would lose its type."""
    plain = type(x) in (Tensor, Sharded) and not is_sharded(x)
    return (
        plain
        and x.ndim > 0
        and x.layout == torch.strided
        and not (x.is_nested or x.is_meta or x.is_quantized)
    )


def _replaced(node: Any, new: dict[int, Tensor]) -> Any:
    """Containers that hold none of them stay the same objects, since a model may fill one."""
    members = None if isinstance(node, torch.nn.utils.rnn.PackedSequence) else pytree.children(node)
    if members is None:
        return new.get(id(node), node)
    changed = {name: _replaced(member, new) for name, member in members.items()}
    return node if all(changed[name] is members[name] for name in members) else pytree.rebuild(node, changed)
