"""`run.metric`: make a torchmetrics metric count each row once.

Every rank counts all rows of a batch that it sees whole, and needs no other. Where rows are each rank's own,
as under `exact=False`, torchmetrics asks for all ranks' states when it computes, and gets them here.
"""

import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from onemesh._util import pytree
from onemesh._util.packing import Flats
from onemesh._util.seeds import key
from onemesh.errors import InvalidArgumentError, UnimplementedError
from onemesh.job.comm import wire
from onemesh.step.collectives import own_values
from onemesh.step.collectives.replicated_values import require_replicated
from onemesh.step.current import step as steps
from onemesh.step.current.batch import Batch
from onemesh.step.current.step import Step
from onemesh.tensor.context import context
from onemesh.tensor.sharded import Sharded

_IN_THE_LOOP = "update it inside the loop over the loader"
_OWN_ROWS = f"{_IN_THE_LOOP}, with this rank's rows and without `run.gather`"
# When entries of a list were added: the batch, which update of it, and the first row.
_When = tuple[int, int, int]


def adopt(step: Step, metric: Any) -> None:
    """Change a `Metric` or a `MetricCollection` in place."""
    library = sys.modules.get("torchmetrics")
    modules = list(metric.modules()) if library and isinstance(metric, torch.nn.Module) else []
    if library is None or not any(isinstance(one, library.Metric) for one in modules):
        raise InvalidArgumentError(
            f"run.metric takes a torchmetrics Metric or MetricCollection, not a {type(metric).__name__}",
            hint="pass an instance; for counts of your own, use `run.sum` or `run.gather` inside the loop",
        )
    step.device.module_to_device(metric)
    wrappers = library.wrappers.abstract.WrapperMetric, library.metric.CompositionalMetric
    for one in modules:
        if isinstance(one, library.MetricCollection):
            # It would group the metrics whose states are equal after one update: on a filler, all of them.
            vars(one).update(_enable_compute_groups=False, _groups_checked=False, _groups={})
        elif isinstance(one, library.Metric) and not (isinstance(one, wrappers) or "_sync_dist" in vars(one)):
            _Counter(one, isinstance(one, library.MeanMetric))


class _Report(NamedTuple):
    """What a rank tells the others of its metric. `ends` and `unowned` are as in `_Counter`."""

    states: tuple[bytes, Flats]
    ends: dict[str, list[tuple[_When, int]]]
    counted: bool  # whether its states differ from the defaults
    unowned: int | None
    with_grad: set[str]  # the states that require grad

    def unpack(self, device: torch.device) -> Any:
        data, flats = self.states
        return wire.unpack(data, {dtype: flat.to(device) for dtype, flat in flats.items()})


class _Counter:
    """Replaces `update`, `forward` and the sync of one metric. A copy of the metric gets a copy of it.

    torchmetrics has no public way to skip an update, or to order the ranks' lists. Users' pickles name this
    class, its methods and its attributes.
    """

    def __init__(self, metric: Any, averages: bool) -> None:
        self._metric, self._averages = metric, averages
        self._inside = False  # whether `forward` is running, which updates by itself
        self._ends: dict[str, list[tuple[_When, int]]] = {}  # by list, its length after each update
        self._last: tuple[int | None, int, int, int] = None, 0, 0, 0  # a batch's name, and its `_When`
        self._unowned: int | None = None  # a checksum of the updates with no batch current
        self._kinds: set[bool] = set()  # for each update since a reset, whether it saw the whole batch
        own = {name: copy.deepcopy(getattr(metric, name)) for name in metric._defaults}  # a group shares them
        vars(metric).update(
            own,
            update=self._guarded(metric.update),
            _wrap_update=self._wrap_update,  # a copy makes its `update` with this
            forward=self._forward,
            _sync_dist=self._sync,
            distributed_available_fn=self._has_peers,
            sync_on_compute=True,
            _to_sync=True,
            compute_with_cache=False,  # or a rank that was not updated would not call the others
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_kinds": set()} | state)  # what 0.2 pickled has none

    def _has_peers(self) -> bool:
        if len(self._kinds) > 1 and _has_peers():
            raise InvalidArgumentError(
                f"this {type(self._metric).__name__} has counted both whole batches and own values",
                hint=f"{_IN_THE_LOOP} alone, or outside it alone",
            )
        return _has_peers() and True not in self._kinds

    def _wrap_update(self, update: Callable[..., None]) -> Callable[..., None]:
        return self._guarded(type(self._metric)._wrap_update(self._metric, update))

    def _guarded(self, update: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(update)
        def guarded(*args: Any, **kwargs: Any) -> None:
            step = steps.active
            if step is None:
                update(*args, **kwargs)
            elif step.batch is not None and not step.batch.rows and not (self._inside and step.part):
                self._count(step, self._skip, args, kwargs)
            else:
                self._count(step, update, args, kwargs)

        return guarded

    def _skip(self, *args: Any, **kwargs: Any) -> None:
        """The update for a filler. torchmetrics has no public way to count one that changes no state."""
        self._metric._update_count += 1

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """The value for the global batch, or in a microbatch for that part."""
        metric, step = self._metric, steps.active
        forward = functools.partial(type(metric).forward, metric)
        if step is None:
            return forward(*args, **kwargs)
        filler = step.part is not None and step.batch is not None and not step.batch.rows
        kept = {name: copy.deepcopy(getattr(metric, name)) for name in metric._defaults} if filler else {}
        before, metric.dist_sync_on_step = metric.dist_sync_on_step, step.part is None and _has_peers()
        try:
            return self._count(step, forward, args, kwargs)
        finally:
            metric.dist_sync_on_step = before
            vars(metric).update(kept)

    def _count(self, step: Step, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Make an update, and note what `_sync` must know of it. Only torchmetrics' count shows a reset."""
        if self._inside:
            return call(*args, **kwargs)
        metric, batch, inputs = self._metric, step.batch, [*args, *kwargs.values()]
        if batch is not None and self._averages and len(inputs) == 1 and not getattr(inputs[0], "ndim", 0):
            kwargs = kwargs | {"weight": batch.held / batch.global_rows}  # a mean over the rows at hand
        if not metric._update_count:
            self._ends, self._unowned, self._kinds = {}, None, set()
        sharded = any(type(tensor) is Sharded for tensor in pytree.tensors(inputs))
        self._kinds.add(whole := sharded or step.sees_whole_batch)
        if whole and not sharded:
            require_replicated(step, "run.metric", inputs[0] if len(inputs) == 1 else inputs)
        if whole:
            return self._call(call, args, kwargs)
        _refuse_gathered(metric, batch, inputs)
        unowned = batch is None and step.mesh.rows.size > 1 and not (self._averages or step.current.chosen)
        if unowned and (checksum := _checksum(inputs, step.totals_are_whole)) is not None:
            self._unowned = key(self._unowned or 0, checksum)
        result, when = self._call(call, args, kwargs), self._when(batch)
        for name in metric._defaults:
            if isinstance(state := getattr(metric, name), list) and (batch is None or batch.rows):
                self._ends.setdefault(name, []).append((when, len(state)))
        return result

    def _call(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A metric may combine the rows of a microbatch, since it adds nothing to the gradient."""
        part, self._inside = context.part, True
        try:
            with part.leniently() if part else contextlib.nullcontext():
                return call(*args, **kwargs)
        finally:
            self._inside = False

    def _when(self, batch: Batch | None) -> _When:
        name, number, update, start = self._last
        if batch is None or batch.name != name:
            number, update = number + (batch is not None or name is not None), 0
        else:
            update = update + 1 if batch.start == start else 0
        self._last = batch.name if batch else None, number, update, batch.start if batch else 0
        return self._last[1:]

    def _sync(self, *args: Any, **kwargs: Any) -> None:
        """Merge all ranks' states as one device would have them. Only `_reductions` says how each merges."""
        step, metric = steps.active, self._metric
        assert step is not None
        step.forbid_in_part("a metric's compute()")
        defaults = metric._defaults
        states = {name: getattr(metric, name) for name in defaults}
        counted = any(
            state if isinstance(state, list) else not torch.equal(state, defaults[name].to(state))
            for name, state in states.items()
        )
        with_grad = {
            name for name, state in states.items() if any(t.requires_grad for t in pytree.tensors(state))
        }
        ends, unowned = ({}, None) if self._inside else (self._ends, self._unowned if counted else None)
        with torch.no_grad():
            mine = _Report(wire.pack(states), ends, counted, unowned, with_grad)
        everyone = step.mesh.rows.exchange(mine, f"compute() of {type(metric).__name__}")
        if unowned is not None and all(one.unowned == unowned for one in everyone):
            raise InvalidArgumentError(
                f"this {type(metric).__name__} would count each row {len(everyone)} times, since all ranks "
                "have updated it with the same rows",
                hint=f"{_IN_THE_LOOP}; or do without `run.metric`" if step.totals_are_whole else _OWN_ROWS,
            )
        device = step.device.device
        ranks = [(one.unpack(device), one.ends) for one in [r for r in everyone if r.counted] or everyone[:1]]
        for name, reduce in metric._reductions.items():
            adds = getattr(reduce, "__name__", "") == "dim_zero_sum"
            if isinstance(defaults[name], list):
                merged: Any = _in_order([(theirs[name], its.get(name, [])) for theirs, its in ranks])
            elif adds:
                start = defaults[name].to(device)
                merged = sum(theirs[name] for theirs, _ in ranks) - (len(ranks) - 1) * start
            else:
                merged = _reduced([theirs[name] for theirs, _ in ranks], reduce)
            if any(name in one.with_grad for one in everyone):
                merged = _with_gradient(step, merged, states[name], adds)
            setattr(metric, name, merged)


def _has_peers() -> bool:
    return steps.active is not None and steps.active.mesh.rows.size > 1


_has_company = _has_peers  # the metrics that 0.2 pickled name it so


def _refuse_gathered(metric: Any, batch: Batch | None, inputs: list[Any]) -> None:
    lengths = {len(one) for one in inputs if isinstance(one, list) or getattr(one, "shape", ()) != ()}
    if batch and lengths == {batch.global_rows} and batch.global_rows != batch.held:
        raise InvalidArgumentError(
            f"this {type(metric).__name__} adds up all ranks by itself, but it was given gathered rows",
            hint=_OWN_ROWS,
        )


def _checksum(inputs: list[Any], of_totals: bool) -> int | None:
    """A hash of an update's rows. If the inputs may be totals, single numbers and texts count too."""
    flats = [x.detach().flatten() for x in pytree.tensors(inputs) if x.numel() > 1 or of_totals]
    plain = [one for _, one in pytree.leaves(inputs) if of_totals and isinstance(one, int | float | str)]
    return key([flat[:: len(flat) // 1024 + 1].tolist() for flat in flats], plain) if flats or plain else None


def _in_order(lists: list[tuple[list[Any], list[tuple[_When, int]]]]) -> list[Any]:
    """The ranks' entries in the order of their rows."""
    runs = []
    for entries, ends in lists:
        marked = [*ends, ((sys.maxsize, 0, 0), len(entries))]
        starts = [0, *(end for _, end in ends)]
        runs += [(when, entries[start:end]) for start, (when, end) in zip(starts, marked, strict=True)]
    return list(itertools.chain.from_iterable(run for _, run in sorted(runs, key=lambda pair: pair[0])))


def _reduced(states: list[torch.Tensor], reduce: Any) -> Any:
    if len(states) == 1:
        return states[0]
    if getattr(reduce, "__name__", "") == "dim_zero_cat":
        return torch.cat([torch.atleast_1d(state) for state in states])
    return torch.stack(states) if reduce is None else reduce(torch.stack(states))


def _with_gradient(step: Step, merged: Any, mine: Any, adds: bool) -> Any:
    """`merged`, connected to this rank's graph, since a batch's value may go into a loss."""
    if adds and isinstance(mine, torch.Tensor):
        mine = mine.to(merged.dtype).expand_as(merged)
        return merged + own_values.all_reduce(step, mine - mine.detach(), True)

    def refuse(gradient: torch.Tensor) -> None:
        raise UnimplementedError(
            "of a metric from run.metric, only states that are sums have a gradient",
            hint="for a loss, call its function in `torchmetrics.functional` on `run.gather(...)`",
        )

    def guard(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            (tensor := tensor.clone().requires_grad_().clone()).register_hook(refuse)
        return tensor

    return pytree.map_tensors(guard, merged)
