"""Hear of the collectives that a script or a library calls by itself, and ask about their groups."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from onemesh._torch.patches import Patches
from onemesh._util.callsite import is_library

# The methods of a process group that combine all ranks' tensors, each with the place of this rank's.
# Functions such as `dist.all_reduce` end in these, also where they were imported by name.
_METHODS = {
    "all_reduce": (0, ["allreduce", "allreduce_coalesced"]),
    "reduce": (0, ["reduce"]),
    "all_gather": (1, ["allgather", "_allgather_base", "all_gather_single"]),
    "gather": (1, ["gather"]),
    "reduce_scatter": (1, ["reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"]),
}
_FOLDER = os.path.dirname(dist.__file__) + os.sep
_FRONTS = tuple(
    _FOLDER + name for name in ("distributed_c10d.py", "c10d_logger.py", f"nn{os.sep}functional.py")
)


def listen(
    patches: Patches,
    wanted: Callable[[], bool],
    listener: Callable[[str, int, list[torch.Tensor], FrameType], None],
) -> None:
    """While it is `wanted`, tell of each call that adds or collects: its name, ranks, tensors and caller."""

    def call(name: str, place: int, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if wanted() and len(args) > place and (caller := _foreign_caller()):
            op = getattr(args[-1], "reduceOp", None)
            if op is None or op.op == dist.ReduceOp.SUM:
                listener(
                    name,
                    group.size(),
                    args[place] if isinstance(args[place], list) else [args[place]],
                    caller,
                )
        return original(group, *args, **kwargs)

    for name, (place, methods) in _METHODS.items():
        for method in methods:
            if hasattr(dist.ProcessGroup, method):  # the names differ between versions of torch
                patches.wrap(dist.ProcessGroup, method, functools.partial(call, name, place))


def _foreign_caller() -> FrameType | None:
    """The frame outside torch and onemesh that has called a collective directly, if one has."""
    frame: FrameType | None = sys._getframe(1)
    called = ""
    while frame is not None and is_library(frame.f_code.co_filename):
        called, frame = frame.f_code.co_filename, frame.f_back
    return frame if called in _FRONTS else None


def is_registered(group: Any) -> bool:
    """Whether torch.distributed knows a group's ranks: not while it is made, nor once it is destroyed."""
    return group in dist.distributed_c10d._world.pg_group_ranks
