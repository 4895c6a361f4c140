"""Make a source of batches from the arguments of `run.loader`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from onemesh.errors import InvalidArgumentError, require_integer
from onemesh.step.data.indexed import Indexed
from onemesh.step.data.lanes import Lanes, LaneSource
from onemesh.step.data.shares import Division
from onemesh.step.data.sources import Source
from onemesh.step.data.streams import Stream

_ARGUMENTS = list(inspect.signature(DataLoader.__init__).parameters)[2:]
_FOR_WORKERS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(frozen=True)
class Plan:
    """What a loader reads. `seed` is that of the user's generator, if one was given."""

    source: Source
    collate: Callable[[Any], Any]
    batch_size: int | None
    shuffle: bool
    seed: int | None
    whole_batch: bool
    division: Division | None
    name: str | None
    resume: str


def plan(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    given: dict[str, Any],
    whole_batch: bool,
    microbatch: int | None,
    parts: int | None,
    name: str | None,
    resume: str,
) -> Plan:
    """Check the arguments, and read those of a `DataLoader` that stands in for the data set."""
    unknown = sorted(set(given) - set(_ARGUMENTS))
    if unknown:
        raise InvalidArgumentError(
            f"run.loader has no argument {unknown[0]!r}",
            hint=f"it takes whole_batch, microbatch, parts, name, resume, {', '.join(_ARGUMENTS)}",
        )
    if name is not None and not isinstance(name, str):
        raise InvalidArgumentError(f"a loader's name must be a string, not {name!r}")
    if resume not in ("replay", "state", "epoch"):
        raise InvalidArgumentError(f'resume must be "replay", "state" or "epoch", not {resume!r}')
    by_state = resume == "state"
    given = {**given, "batch_size": batch_size, "shuffle": bool(shuffle)}
    if isinstance(dataset, DataLoader):
        changed = {k: v for k, v in given.items() if (k, v) not in (("batch_size", 1), ("shuffle", False))}
        dataset, given = dataset.dataset, {**_settings(dataset), **changed}
    size, sampler, batch_sampler = given["batch_size"], given.get("sampler"), given.get("batch_sampler")
    size = None if size is None else require_integer("batch_size", size, 1)
    _check(size, given["shuffle"], sampler, batch_sampler)
    options = {one: given[one] for one in _FOR_WORKERS if given.get(one) is not None}
    drop_last = bool(given.get("drop_last"))
    collate = given.get("collate_fn") or (default_convert if size is None else default_collate)
    indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, Lanes):
        _refuse_order(given)
        source: Source = LaneSource(dataset, size, drop_last, options, by_state)
    elif isinstance(dataset, IterableDataset) or not indexed:
        _check_stream(dataset, given)
        source = Stream(dataset, size, drop_last, options, by_state)
    elif by_state:
        raise InvalidArgumentError(
            'resume="state" is for streams and lanes, but this data set has indices',
            hint="leave it out: such a data set resumes at once, and exactly",
        )
    elif batch_sampler is not None:
        source, size = Indexed(dataset, batch_sampler, None, False, options), None
    elif size is None:
        raise InvalidArgumentError(
            "batch_size=None is for streams, but this data set has indices",
            hint="if each item is a whole batch, loop over them and call `run.split(item)`",
        )
    elif sampler is None and not hasattr(dataset, "__len__"):
        raise InvalidArgumentError(f"a {type(dataset).__name__} without `__len__` needs a sampler")
    else:
        source = Indexed(dataset, given["shuffle"] if sampler is None else sampler, size, drop_last, options)
    generator = given.get("generator")
    seed = generator.initial_seed() if generator else None
    division = None if microbatch is None and parts is None else Division.of(microbatch, parts, "microbatch")
    return Plan(source, collate, size, given["shuffle"], seed, whole_batch, division, name, resume)


def _settings(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that would make `loader` again."""
    names = (*_FOR_WORKERS, "batch_size", "drop_last", "collate_fn", "generator")
    settings = {**{name: getattr(loader, name) for name in names}, "shuffle": False}
    sampler = loader.sampler
    if isinstance(loader.dataset, IterableDataset):
        return settings
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**settings, "batch_size": 1, "batch_sampler": loader.batch_sampler}
    if (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return {**settings, "shuffle": True, "generator": sampler.generator}
    return settings if type(sampler) is SequentialSampler else {**settings, "sampler": sampler}


def _check(size: Any, shuffle: bool, sampler: Any, batch_sampler: Any) -> None:
    inner = batch_sampler.sampler if isinstance(batch_sampler, BatchSampler) else batch_sampler
    if isinstance(sampler, DistributedSampler) or isinstance(inner, DistributedSampler):
        raise InvalidArgumentError(
            "run.loader splits each batch over the ranks itself, but it got a DistributedSampler",
            hint="drop the sampler, pass `shuffle=True`, and make batch_size the rows over all ranks",
        )
    if shuffle + (sampler is not None) + (batch_sampler is not None) > 1:
        raise InvalidArgumentError("shuffle, sampler and batch_sampler each set the order: pass only one")
    if batch_sampler is not None and size != 1:
        raise InvalidArgumentError("a batch_sampler sets the size of batches: leave batch_size out")


def _refuse_order(given: dict[str, Any]) -> None:
    if given["shuffle"] or given.get("sampler") is not None or given.get("batch_sampler") is not None:
        raise InvalidArgumentError(
            "a stream has no indices, so it takes no shuffle, sampler or batch_sampler",
            hint="shuffle inside the stream; `random`, NumPy and torch are seeded there alike on all ranks",
        )


def _check_stream(dataset: Any, given: dict[str, Any]) -> None:
    if not (hasattr(dataset, "__iter__") or callable(dataset)):
        raise InvalidArgumentError(
            f"run.loader takes a data set, a DataLoader, an iterable or a function that makes one, "
            f"not a {type(dataset).__name__}"
        )
    _refuse_order(given)
    if given.get("num_workers") and (
        isinstance(dataset, Iterator) or not isinstance(dataset, IterableDataset)
    ):
        raise InvalidArgumentError(
            f"each worker would repeat the whole {type(dataset).__name__}",
            hint="leave num_workers out, or write an IterableDataset that divides itself among workers",
        )
