"""One process, several GPUs, and helpers for batches of sequences."""

from onemesh.data_parallel.gathering import force_gatherable
from onemesh.data_parallel.module import DataParallel
from onemesh.data_parallel.padding import make_non_pad_mask, make_pad_mask, pad_collate
from onemesh.data_parallel.rows import PerRow

__all__ = ["DataParallel", "PerRow", "force_gatherable", "make_non_pad_mask", "make_pad_mask", "pad_collate"]
