"""Record what a script computes, or compare it with the reference."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from onemesh._util import pytree
from onemesh._util.callsite import user_line
from onemesh._util.shards import is_shard, local
from onemesh.job.devices import HALF_DTYPES
from onemesh.step.current.step import Step
from onemesh.tensor.redistribute import settle
from onemesh.tensor.sharded import peel
from onemesh.tools.check import compare
from onemesh.tools.check.findings import Finding, Log
from onemesh.tools.check.reference import Piece, Reference

_WHOLE_UP_TO = 1 << 18  # larger tensors are compared on their first columns
_COLUMNS = 32
_ELEMENTS_PER_STEP = 1 << 27


class Observer:
    """One rank's view. With `nudge` None it records; else it follows, from weights nudged by so many bits."""

    def __init__(self, folder: Path, log: Log, nudge: int | None) -> None:
        self.inner_eps = 0.0  # of the arithmetic inside the optimizer, if that is coarser
        self.log, self.recording, self._nudge = log, nudge is None, nudge or 0
        self.models: list[nn.Module] = []
        self._reference = Reference(folder)
        self._counts: Counter[object] = Counter()
        self._budget, self._eps = _ELEMENTS_PER_STEP, torch.finfo(torch.float32).eps
        self._sources: dict[object, int] = {}
        self._before: dict[str, torch.Tensor] = {}
        if not self.recording:
            self._reference.open(log.steps)

    def next_step(self) -> bool:
        """End a step. False if the reference has no further one."""
        self.log.steps += 1
        self._counts, self._sources, self._budget = Counter(), {}, _ELEMENTS_PER_STEP
        if self.recording:
            self._reference.write(self.log.steps - 1)
        return self.recording or self._reference.open(self.log.steps)

    def end(self) -> None:
        """Keep what the script computed after its last step."""
        if self.recording:
            self._reference.write(self.log.steps)

    def rows(self, step: Step, kind: str, what: str, data: Any) -> None:
        """Tensors that were computed from the current batch."""
        whole = step.exact and step.part is None
        batch = None if whole else step.batch
        if batch is not None and not batch.rows:
            return
        # A batch's name may come of its data, which is yet to be compared.
        source = step.part is None and batch and self._sources.setdefault(batch.name, len(self._sources))
        call = self._name(what, source, scope=step.part and step.part.number)
        start, rows = (0, 0) if batch is None else (batch.start, batch.rows)
        found: dict[str, tuple[float, str]] = {}
        for path, name, piece in _pieces(data, start, rows):
            if not (whole or piece.values.dim()):
                continue  # a loss of some rows
            if self.recording:
                self._record(call + name, piece, kind == "batch")
                continue
            columns = self._reference.value(f"{call}{name} columns")
            error = compare.match(piece, self._reference.pieces(call + name), columns)
            if error is not None:
                found[path] = min((error, name), found.get(path, (error, name)))
        for path, (error, name) in found.items():
            self._find(kind, call + name, what + path, error)

    def _record(self, name: str, piece: Piece, always: bool) -> None:
        values = peel(piece.values)[0].detach()
        columns = _COLUMNS if values.numel() > _WHOLE_UP_TO and values.dim() > 1 else None
        values = values[..., :columns] if columns else values
        self._budget -= values.numel()
        if self._budget > 0 or always:
            self._reference.note(f"{name} columns", columns)
            self._reference.add(name, replace(piece, values=values))

    def figure(self, kind: str, what: str, value: Any, **facts: Any) -> None:
        """A plain value that must be the same for any number of ranks."""
        name = self._name(what)
        if self.recording:
            self._reference.note(name, value)
            return
        expected = self._reference.value(name)
        if expected is not None:
            mine, theirs = (torch.tensor(x, dtype=torch.float64, device="cpu") for x in (value, expected))
            # The last digit of a printed number may have been rounded the other way.
            within = "unit" in facts and abs(value - expected) < 1.5 * facts["unit"]
            error = 0.0 if within else compare.distance(mine, theirs)
            facts |= {} if kind == "draw" else {"found": value, "expected": expected}  # a key tells nothing
            self._find(kind, name, what, error, **facts)

    def placed(self, step: Step, model: nn.Module, takes_weights: bool) -> None:
        if all(model is not known for known in self.models):
            self.models.append(model)
        used = {HALF_DTYPES.get(step.precision), *(p.dtype for p in model.parameters())}
        halves = [dtype for dtype in HALF_DTYPES.values() if dtype in used]
        self._eps = max([self._eps, *(torch.finfo(dtype).eps for dtype in halves)])
        if takes_weights:
            self.weights("the initial value of", [model])

    def gradients(self) -> None:
        """Compare the gradients, then take over the reference's, so the optimizer gets the same input."""
        call = self._name("gradients")
        named = [(name, p) for name, p in self._state(self.models) if p.requires_grad]
        if self.recording:
            present = [(name, p.grad.to_dense()) for name, p in named if p.grad is not None]
            for name, gradient in present:
                self._reference.add(call + name, Piece(gradient))
            self._reference.note(call, math.hypot(*(compare.norm(gradient) for _, gradient in present)))
            return
        total = self._reference.value(call)
        for name, parameter in reversed(named) if total is not None else ():
            pieces, found, factor = self._reference.pieces(call + name), parameter.grad, None
            if not pieces or found is None:
                error = 0.0 if not pieces and found is None else math.inf
            else:
                expected = _my_part(pieces[0].values, parameter)
                mine = found.to_dense() if found.is_sparse else local(found)
                # A gradient that is zero in theory, as that of a bias before a norm, is all rounding.
                error = compare.distance(mine, expected, max(compare.norm(pieces[0].values), total / 100))
                factor = compare.factor(mine, expected) if error > self._limit else None
                if mine.shape == expected.shape and not found.is_sparse:
                    mine.copy_(expected)
            self._find("gradient", call + name, f"the gradient of {name}", error, factor=factor)

    def weights(self, words: str, models: list[nn.Module] | None = None) -> None:
        """Compare the weights, by the size of their last change, then take over the reference's."""
        # `spread` places a model again when it has changed, and more often if it is sharded.
        call = self._name(words, *(self._number(model) for model in models or ()))
        for name, tensor in self._state(models or self.models):
            if self.recording:
                self._reference.add(call + name, Piece(tensor))
                continue
            for piece in self._reference.pieces(call + name):
                whole, mine = piece.values, local(tensor.data)
                expected, before = _my_part(whole, tensor), self._before.get(name)
                scale = compare.norm(whole)
                if before is not None and before.shape == whole.shape and tensor.requires_grad:
                    scale = (
                        compare.norm(whole - before) + scale * 8 * torch.finfo(whole.dtype).eps / self._limit
                    )
                self._before[name] = whole
                self._find("weight", call + name, f"{words} {name}", compare.distance(mine, expected, scale))
                if mine.shape == expected.shape:
                    mine.copy_(self._nudged(expected) if tensor.requires_grad else expected)

    def unnudge(self) -> None:
        """Before an optimizer's step: undo the nudge, which is meant for forward and backward alone."""
        for name, tensor in self._state(self.models) if self._nudge else ():
            if tensor.requires_grad and name in self._before:
                exact = self._before[name].to(tensor.device)
                tensor.data.copy_(
                    torch.where(tensor == self._nudged(exact.cpu()).to(tensor.device), exact, tensor)
                )

    @property
    def _limit(self) -> float:
        return max(2e-5, 4 * self._eps)

    def _nudged(self, values: torch.Tensor) -> torch.Tensor:
        return compare.nudged(values, self._eps, self._nudge) if self._nudge else values

    def _state(self, models: list[nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
        """Trained weights and stored buffers. Frozen weights show in the outputs, and would fill the disk."""
        for model in models:
            number = self._number(model)
            owner = f" (model {number + 1})" if number else ""
            stored = set(model.state_dict(keep_vars=True))
            trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
            buffers = [(name, settle(b)) for name, b in model.named_buffers() if name in stored]
            yield from ((name + owner, tensor) for name, tensor in (*trained, *buffers))

    def _number(self, model: nn.Module) -> int:
        return [id(known) for known in self.models].index(id(model))

    def _name(self, *parts: object, scope: object = None) -> str:
        """A name for the next event of this kind. Each microbatch, the `scope`, counts anew."""
        self._counts[parts, scope] += 1
        return f"{parts} {self._counts[parts, scope]} "

    def _find(self, kind: str, name: str, what: str, error: float, **facts: Any) -> None:
        limit = 2e-5 if kind in ("batch", "setting") else self._limit
        if kind == "weight" and limit < error <= 16 * self.inner_eps:
            message = (
                "this optimizer rounds to 16 bits inside, so its updates on shards are not one device's: "
            )
            message += f"up to {16 * self.inner_eps:.0e} passes as rounding"
            self.log.notes.append(("rounding", user_line(), message, ""))
            error = 0.0
        self.log.findings.append(Finding(self.log.steps, kind, name, what, user_line(), error, limit, facts))


def _my_part(whole: torch.Tensor, like: Any) -> torch.Tensor:
    if not is_shard(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()


def _has_values(leaf: Any) -> bool:
    """A new tensor has none before its first use, and a check must not change how it is then sharded."""
    plain, layouts = peel(leaf)
    unmade = any(layout.axis is None and layout.fill is not None for layout in layouts)
    return type(plain) is torch.Tensor and plain.layout == torch.strided and not (unmade or plain.is_nested)


def _pieces(data: Any, start: int, rows: int) -> Iterator[tuple[str, str, Piece]]:
    """Each tensor's path, and a name and a piece for each way to read it: in a list, it may be one row's."""

    def is_per_row(node: Any) -> bool:
        return isinstance(node, list | tuple) and len(node) == rows > 0

    def plain(node: Any) -> list[tuple[str, torch.Tensor]]:
        return [(path, leaf) for path, leaf in pytree.leaves(node) if _has_values(leaf)]

    for path, leaf in plain(data):
        yield path, path, Piece(leaf, start, rows)
    for path, node in pytree.leaves(data, is_per_row):
        for row, member in enumerate(node if is_per_row(node) else ()):
            for inner, leaf in plain(member):
                yield f"{path}[{row}]{inner}", f"{path} row {start + row}{inner}", Piece(leaf)
