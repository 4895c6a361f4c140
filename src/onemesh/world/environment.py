"""This process's place in a job, as its launcher's variables tell it. Imports no torch."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    """A rank's number and the world's size, in the job and on this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def identity() -> Identity:
    """What the launcher's variables say; a world of one where there is no launcher."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return Identity()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return Identity(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
