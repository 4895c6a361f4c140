"""Check the arguments of `run.loader`, and choose the `Source` that reads its data."""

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
from onemesh.step.data.batch_source import Source
from onemesh.step.data.indexed import Indexed
from onemesh.step.data.iterable import Stream
from onemesh.step.data.lanes import Lanes, LaneSource
from onemesh.step.data.row_slicing import Division
from onemesh.step.data.sampling import Sampled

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
class LoaderPlan:
    """A loader's arguments, checked. `seed` is that of the script's generator, if one was given."""

    source: Source
    collate: Callable[[Any], Any]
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
) -> LoaderPlan:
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
    given = {**given, "batch_size": batch_size, "shuffle": bool(shuffle)}
    if isinstance(dataset, DataLoader):
        changed = {k: v for k, v in given.items() if (k, v) not in (("batch_size", 1), ("shuffle", False))}
        dataset, given = dataset.dataset, {**_settings(dataset), **changed}
    if given["batch_size"] is not None:
        given["batch_size"] = require_integer("batch_size", given["batch_size"], 1)
    source, generator = _source(dataset, given, by_state=resume == "state"), given.get("generator")
    collate = given.get("collate_fn") or (default_convert if given["batch_size"] is None else default_collate)
    seed = generator.initial_seed() if generator else None
    division = None if microbatch is None and parts is None else Division.of(microbatch, parts, "microbatch")
    return LoaderPlan(source, collate, given["shuffle"], seed, whole_batch, division, name, resume)


def _source(dataset: Any, given: dict[str, Any], by_state: bool) -> Source:
    size, shuffle, drop_last = given["batch_size"], given["shuffle"], bool(given.get("drop_last"))
    sampler, batch_sampler = given.get("sampler"), given.get("batch_sampler")
    options = {name: given[name] for name in _FOR_WORKERS if given.get(name) is not None}
    _check_order(size, shuffle, sampler, batch_sampler)
    has_indices = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset | Lanes) or not has_indices:
        _check_stream(dataset, shuffle or sampler is not None or batch_sampler is not None, options)
        kind = LaneSource if isinstance(dataset, Lanes) else Stream
        return kind(dataset, size, drop_last, options, by_state)
    if by_state:
        raise InvalidArgumentError(
            'resume="state" is for streams and lanes, but this data set has indices',
            hint="leave it out: such a data set resumes at once, and exactly",
        )
    if batch_sampler is not None:
        return Sampled(dataset, None, False, options, batch_sampler)
    if size is None:
        raise InvalidArgumentError(
            "batch_size=None is for streams, but this data set has indices",
            hint="if each item is a whole batch, loop over them and call `run.split(item)`",
        )
    if sampler is not None:
        return Sampled(dataset, size, drop_last, options, sampler)
    if not hasattr(dataset, "__len__"):
        raise InvalidArgumentError(f"a {type(dataset).__name__} without `__len__` needs a sampler")
    return Indexed(dataset, size, drop_last, options, shuffle)


def _settings(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that would make `loader` again."""
    names = (*_FOR_WORKERS, "batch_size", "drop_last", "collate_fn", "generator")
    settings = {**{name: getattr(loader, name) for name in names}, "shuffle": False}
    sampler: Any = loader.sampler
    if isinstance(loader.dataset, IterableDataset):
        return settings
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**settings, "batch_size": 1, "batch_sampler": loader.batch_sampler}
    shuffles = type(sampler) is RandomSampler and not sampler.replacement
    if shuffles and len(sampler) == len(sampler.data_source):
        return {**settings, "shuffle": True, "generator": sampler.generator}
    return settings if type(sampler) is SequentialSampler else {**settings, "sampler": sampler}


def _check_order(size: Any, shuffle: bool, sampler: Any, batch_sampler: Any) -> None:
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


def _check_stream(dataset: Any, has_order: bool, options: dict[str, Any]) -> None:
    if not (isinstance(dataset, Lanes) or hasattr(dataset, "__iter__") or callable(dataset)):
        raise InvalidArgumentError(
            f"run.loader takes a data set, a DataLoader, an iterable or a function that makes one, "
            f"not a {type(dataset).__name__}"
        )
    if has_order:
        raise InvalidArgumentError(
            "a stream has no indices, so it takes no shuffle, sampler or batch_sampler",
            hint="shuffle inside the stream; `random`, NumPy and torch are seeded there alike on all ranks",
        )
    divides_itself = isinstance(dataset, IterableDataset | Lanes) and not isinstance(dataset, Iterator)
    if options.get("num_workers") and not divides_itself:
        raise InvalidArgumentError(
            f"each worker would repeat the whole {type(dataset).__name__}",
            hint="leave num_workers out, or write an IterableDataset that divides itself among workers",
        )
