"""Come between a `DataLoader`'s iterator and its sampler, its collate function and its reader."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from onemesh._torch.patches import Original, Patches

Base = _BaseDataLoaderIter


def wrap_iterators(patches: Patches, made: Callable[[Any, Any], None], index: Original) -> None:
    """Call `made(iterator, loader)` before an iterator has read, and `index` for its sampler's batches."""

    def init(original: Original, iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        made(iterator, loader)

    patches.wrap(Base, "__init__", init)
    patches.wrap(Base, "_next_index", index)


def collate_with(iterator: Any, collate: Callable[[Any], Any]) -> None:
    """Give an iterator that was just made, and its workers, another collate function."""
    iterator._collate_fn = collate


def swap_indices(iterator: Any, indices: Iterator[Any]) -> Iterator[Any]:
    """Give an iterator other batches of indices, and return those that it had left."""
    left: Iterator[Any] = iterator._sampler_iter
    iterator._sampler_iter = indices
    return left


def batches_samples(loader: DataLoader[Any]) -> bool:
    """Whether the collate function gets a list of samples, and not one item of the data set."""
    return bool(loader._auto_collation)


def wrap_passes(patches: Patches, begin: Original, give: Original) -> None:
    """`begin(original, loader)` then makes each iterator, and `give(original, iterator)` its batches."""
    patches.wrap(DataLoader, "_get_iterator", begin)
    patches.wrap(Base, "__next__", give)
