"""With `om.Run`: record the values of each step on one rank, or compare a rank's with those."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from onemesh._util import pytree
from onemesh._util.callsite import user_line
from onemesh._util.shards import is_shard, local
from onemesh.job.devices import HALF_DTYPES
from onemesh.step.current.step import Step
from onemesh.tensor.redistribute import resolve
from onemesh.tensor.sharded import unwrap
from onemesh.tools.check import compare
from onemesh.tools.check.compare import Piece
from onemesh.tools.check.probe import Probe, fetch
from onemesh.tools.check.trace import Comparison, Note

_WHOLE_UP_TO = 1 << 18  # elements; larger tensors are compared on their first columns
_COLUMNS = 32
_ELEMENTS_PER_STEP = 1 << 27
_LIMIT = 2e-5  # the relative difference that is rounding in float32


class Values:
    """A value is known by what it is, and by how often that has come in its step.

    Attributes:
        models: Those of `run.model`, in order.
        optimizer_eps: The rounding error inside the optimizer, if that computes in 16 bits.
    """

    def __init__(self, probe: Probe) -> None:
        self.models: list[nn.Module] = []
        self.optimizer_eps = 0.0
        self._probe, self._records = probe, probe.plan.reference is None
        self._eps = torch.finfo(torch.float32).eps
        self._before: dict[str, torch.Tensor] = {}  # the reference's weights at the last step
        self.begin_step()
        if self._records:
            probe.on_step_end.append(self._write)
            probe.on_finish.append(self._write)  # what the script computes after its last step

    def begin_step(self) -> bool:
        """False if the reference ended before this step."""
        probe = self._probe
        self._counts, self._sources, self._budget = Counter[object](), dict[object, int](), _ELEMENTS_PER_STEP
        self._values: dict[str, Any] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        if probe.plan.reference is None:
            self._values = probe.step.values
            return True
        path, recorded = probe.plan.reference.path(probe.number, "tensors"), probe.recorded[0]
        if not path.exists():
            return False
        step = probe.recorded_step or recorded.step
        self._values, self._tensors = step.values, fetch(path)
        return step is not recorded.step or bool(step.backwards) or "stopped" not in recorded.seen

    def rows(self, step: Step, kind: str, what: str, data: Any) -> None:
        """Tensors that were computed from the current batch."""
        whole = step.exact and step.part is None
        batch = None if whole else step.batch
        if batch is not None and not batch.rows:
            return
        # A batch's name may come of its data, which is yet to be compared.
        source = step.part is None and batch and self._sources.setdefault(batch.name, len(self._sources))
        call = self._name(what, source, microbatch=step.part and step.part.number)
        start, rows = (0, 0) if batch is None else (batch.start, batch.rows)
        found: dict[str, tuple[float, str]] = {}
        for path, name, piece in _pieces(data, start, rows):
            if not (whole or piece.values.dim()):
                continue  # a loss of some rows
            if self._records:
                self._add_within_budget(call + name, piece, always=kind == "batch")
                continue
            columns = self._values.get(f"{call}{name} columns")
            error = compare.match(piece, self._recorded(call + name), columns)
            if error is not None:
                found[path] = min((error, name), found.get(path, (error, name)))
        for path, (error, name) in found.items():
            self._compared(kind, call + name, what + path, error)

    def number(self, kind: str, what: str, value: Any, tolerance: float = 0.0) -> None:
        """A number, or a list of them, that must be the same for any number of ranks."""
        name = self._name(what)
        if self._records:
            self._values[name] = value
        elif (expected := self._values.get(name)) is not None:
            mine, theirs = (torch.tensor(x, dtype=torch.float64, device="cpu") for x in (value, expected))
            error = 0.0 if tolerance and abs(value - expected) < tolerance else compare.distance(mine, theirs)
            shown = {} if kind == "draw" else {"found": value, "expected": expected}  # a key tells nothing
            self._compared(kind, name, what, error, **shown)

    def add_model(self, step: Step, model: nn.Module) -> None:
        """A model was placed. Unless the script resumes, it starts from the reference's weights."""
        if all(model is not known for known in self.models):
            self.models.append(model)
        used = {HALF_DTYPES.get(step.precision), *(p.dtype for p in model.parameters())}
        self._eps = max([self._eps, *(torch.finfo(d).eps for d in HALF_DTYPES.values() if d in used)])
        if not self._probe.plan.first_step:
            self.weights("the initial value of", model)

    @torch.no_grad()
    def gradients(self) -> None:
        """Compare the gradients, then take over the reference's, so the optimizer gets the same input."""
        call = self._name("gradients")
        named = [(name, p) for name, p in self._state(self.models) if p.requires_grad]
        if self._records:
            present = [(name, p.grad.to_dense()) for name, p in named if p.grad is not None]
            for name, gradient in present:
                self._add(call + name, Piece(gradient))
            self._values[call] = math.hypot(*(compare.norm(gradient) for _, gradient in present))
            return
        if (total := self._values.get(call)) is None:
            return
        for name, parameter in reversed(named):
            pieces, found, factor = self._recorded(call + name), parameter.grad, None
            if not pieces or found is None:
                error = 0.0 if not pieces and found is None else math.inf
            else:
                expected = _my_shard(pieces[0].values, parameter)
                mine = found.to_dense() if found.is_sparse else local(found)
                error = compare.distance(mine, expected, compare.gradient_scale(pieces[0].values, total))
                factor = compare.factor(mine, expected) if error > self._limit else None
                if mine.shape == expected.shape and not found.is_sparse:
                    mine.copy_(expected)
            self._compared("gradient", call + name, f"the gradient of {name}", error, factor=factor)

    @torch.no_grad()
    def weights(self, words: str, *models: nn.Module) -> None:
        """Compare the weights, by the size of their last change, then take over the reference's."""
        # `spread` places a model again when it has changed, and more often if it is sharded.
        call = self._name(words, *map(self._number_of, models))
        for name, tensor in self._state(list(models) or self.models):
            if self._records:
                self._add(call + name, Piece(tensor))
                continue
            for piece in self._recorded(call + name):
                whole, mine = piece.values, local(tensor.data)
                expected, scale = _my_shard(whole, tensor), compare.norm(whole)
                before = self._before.get(name)
                if before is not None and before.shape == whole.shape and tensor.requires_grad:
                    last_bits = scale * 8 * torch.finfo(whole.dtype).eps
                    scale = compare.norm(whole - before) + last_bits / self._limit
                self._before[name] = whole
                error = compare.distance(mine, expected, scale)
                self._compared("weight", call + name, f"{words} {name}", error)
                if mine.shape == expected.shape:
                    mine.copy_(self._nudged(expected) if tensor.requires_grad else expected)

    @torch.no_grad()
    def unnudge(self) -> None:
        """Before an optimizer's step: undo the nudge, which is meant for forward and backward alone."""
        for name, tensor in self._state(self.models) if self._probe.plan.nudge else ():
            if tensor.requires_grad and name in self._before:
                exact = self._before[name]
                is_nudged = tensor == self._nudged(exact).to(tensor.device)
                tensor.data.copy_(torch.where(is_nudged, exact.to(tensor.device), tensor))

    @property
    def _limit(self) -> float:
        return max(_LIMIT, 4 * self._eps)

    def _nudged(self, values: torch.Tensor) -> torch.Tensor:
        return compare.nudged(values, self._eps, self._probe.plan.nudge)

    def _state(self, models: list[nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
        """Trained weights and stored buffers. Frozen weights show in the outputs, and would fill the disk."""
        for model in models:
            owner = f" (model {number + 1})" if (number := self._number_of(model)) else ""
            stored = set(model.state_dict(keep_vars=True))
            trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
            buffers = [(name, resolve(b)) for name, b in model.named_buffers() if name in stored]
            yield from ((name + owner, tensor) for name, tensor in (*trained, *buffers))

    def _number_of(self, model: nn.Module) -> int:
        return [id(known) for known in self.models].index(id(model))

    def _name(self, *parts: object, microbatch: object = None) -> str:
        """A name for the next value of this kind. Each microbatch counts anew."""
        self._counts[parts, microbatch] += 1
        return f"{parts} {self._counts[parts, microbatch]} "

    def _add(self, name: str, piece: Piece) -> None:
        """Each microbatch adds a piece under the same name."""
        slot = str(len(self._tensors))
        self._tensors[slot] = piece.values.detach().to("cpu", copy=True).contiguous()
        self._values.setdefault(name, []).append((slot, piece.start, piece.rows))

    def _add_within_budget(self, name: str, piece: Piece, always: bool) -> None:
        values = unwrap(piece.values)[0].detach()
        columns = _COLUMNS if values.numel() > _WHOLE_UP_TO and values.dim() > 1 else None
        values = values[..., :columns] if columns else values
        self._budget -= values.numel()
        if self._budget > 0 or always:
            self._values[f"{name} columns"] = columns
            self._add(name, piece._replace(values=values))

    def _write(self) -> None:
        save_file(self._tensors, self._probe.plan.path(self._probe.number, "tensors"))

    def _recorded(self, name: str) -> list[Piece]:
        return [Piece(self._tensors[slot], start, rows) for slot, start, rows in self._values.get(name, ())]

    def _compared(self, kind: str, name: str, what: str, error: float, **more: Any) -> None:
        trace, limit = self._probe.trace, _LIMIT if kind in ("batch", "setting") else self._limit
        if kind == "weight" and limit < error <= 16 * self.optimizer_eps:
            message = (
                "this optimizer rounds to 16 bits inside, so its updates on shards are not one device's: "
                f"up to {16 * self.optimizer_eps:.0e} passes as rounding"
            )
            trace.notes.append(Note("rounding", message, user_line()))
            error = 0.0
        comparison = Comparison(self._probe.number, kind, name, what, user_line(), error, limit, **more)
        trace.comparisons.append(comparison)


def _my_shard(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's part of `whole`, if `like` is a DTensor. It takes no collective."""
    if not is_shard(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()


def _has_values(leaf: Any) -> bool:
    """A new tensor has none before its first use, and a check must not change how it is then sharded."""
    plain, layouts = unwrap(leaf)
    unmade = any(layout.axis is None and layout.lazy is not None for layout in layouts)
    return type(plain) is torch.Tensor and plain.layout == torch.strided and not (unmade or plain.is_nested)


def _pieces(data: Any, start: int, rows: int) -> Iterator[tuple[str, str, Piece]]:
    """Each tensor's path, and a name and a piece for each way to read it: in a list, it may be one row's."""

    def is_per_row(node: Any) -> bool:
        return isinstance(node, list | tuple) and len(node) == rows > 0

    def tensors(node: Any) -> list[tuple[str, torch.Tensor]]:
        return [(path, leaf) for path, leaf in pytree.leaves(node) if _has_values(leaf)]

    for path, leaf in tensors(data):
        yield path, path, Piece(leaf, start, rows)
    for path, node in pytree.leaves(data, is_per_row):
        for row, member in enumerate(node if is_per_row(node) else ()):
            for inner, leaf in tensors(member):
                yield f"{path}[{row}]{inner}", f"{path} row {start + row}{inner}", Piece(leaf)
