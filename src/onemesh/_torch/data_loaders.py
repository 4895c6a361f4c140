"""Hooks into a `DataLoader`'s iterator, for which torch has no public class and no hook."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

from onemesh._torch.patches import Original, Patches

Base = _BaseDataLoaderIter


def wrap_iterators(patches: Patches, made: Callable[[Any, Any], None], index: Original) -> None:
    """Only the iterator knows which indices a batch has, and its workers start before the first is asked for.

    `made(iterator, loader)` is called before an iterator has read, and `index` for each batch of indices.
    """

    def init(original: Original, iterator: Any, loader: Any) -> None:
        """An iterator's workers start as it is made, so its collate function is replaced before that."""
        original(iterator, loader)
        made(iterator, loader)

    patches.wrap(Base, "__init__", init)
    patches.wrap(Base, "_next_index", index)


def collate_with(iterator: Any, collate: Callable[[Any], Any]) -> None:
    """Replace a new iterator's collate function. Setting the loader's would change the script's object."""
    iterator._collate_fn = collate


def swap_indices(iterator: Any, indices: Iterator[Any]) -> Iterator[Any]:
    """Replace an iterator's remaining indices, which it returns. Nothing public can skip a batch unread."""
    left: Iterator[Any] = iterator._sampler_iter
    iterator._sampler_iter = indices
    return left


def batches_samples(loader: DataLoader[Any]) -> bool:
    """Whether the collate function gets a list of samples, and not one item of the data set."""
    return loader.batch_sampler is not None


def wrap_passes(patches: Patches, begin: Original, give: Original) -> None:
    """The script makes its own loaders, which must read only a rank's rows and give sharded batches.

    `begin(original, loader)` makes each iterator, and `give(original, iterator)` each of its batches.
    """
    patches.wrap(DataLoader, "_get_iterator", begin)
    patches.wrap(Base, "__next__", give)


def hide_worker() -> None:
    """Make `get_worker_info()` return None in this worker, or a lane would divide itself again."""
    worker._worker_info = None
