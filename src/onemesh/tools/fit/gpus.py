"""The GPUs that `--gpu` names, and how sizes are written. Imports no torch."""

import difflib
import re
from dataclasses import dataclass

from onemesh.errors import InvalidArgumentError

MIB, GIB = 1 << 20, 1 << 30
PER_MACHINE = 8
MARGIN = 0.05  # of the memory: how far a fit is off on most published peaks
# Outside torch's allocator, or kept by cuBLAS for good. Both vary with the driver and the network.
CONTEXT, NCCL = GIB, GIB

# The GiB that CUDA offers, rounded down, and the compute capability.
_KNOWN = {
    "b200": (178.3, (10, 0)),
    "h200": (139.7, (9, 0)),
    "h100-nvl": (93.0, (9, 0)),
    "h100": (79.1, (9, 0)),
    "a100": (79.1, (8, 0)),
    "a100-40gb": (39.3, (8, 0)),
    "a6000": (47.4, (8, 6)),
    "a40": (44.3, (8, 6)),
    "l40s": (44.3, (8, 9)),
    "a10g": (21.9, (8, 6)),
    "l4": (21.9, (8, 9)),
    "rtx5090": (31.3, (12, 0)),
    "rtx4090": (23.5, (8, 9)),
    "rtx3090": (23.5, (8, 6)),
    "v100-32gb": (31.7, (7, 0)),
    "v100": (15.7, (7, 0)),
    "t4": (14.5, (7, 5)),
}
_SPELLINGS = {re.sub(r"\W|rtx", "", name): name for name in _KNOWN}
_SPELLINGS |= {"h10080gb": "h100", "a10080gb": "a100", "v10016gb": "v100", "a10": "a10g"}


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU: its name, its bytes of memory, and its compute capability."""

    name: str
    capacity: int
    capability: tuple[int, int] = (9, 0)


def named(text: str) -> Gpu:
    """The GPU of a name such as `h100`, or of a size such as `24GiB`. As on a GPU's box, GB means GiB."""
    plain = text.strip().lower()
    if size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mg])i?b", plain):
        capacity = int(float(size[1]) * (MIB if size[2] == "m" else GIB))
        if capacity:
            return Gpu(f"GPU of {size[1]} {size[2].upper()}iB", capacity)
    name = _SPELLINGS.get(re.sub(r"[\W_]|rtx|nvidia", "", plain))
    if name is None:
        close = difflib.get_close_matches(plain, _KNOWN, 1, cutoff=0.8)  # an h800 is no misspelt h200
        guess = f"did you mean {close[0]}? " if close else ""
        raise InvalidArgumentError(
            f"--gpu takes a GPU's name, or a size such as 24GiB, but got {text!r}",
            hint=f"{guess}The names are {', '.join(_KNOWN)}",
        )
    gibs, capability = _KNOWN[name]
    return Gpu(name, int(gibs * GIB), capability)


def overhead(ranks: int) -> int:
    """The bytes of each GPU that tensors cannot have."""
    return CONTEXT + NCCL * (ranks > 1)


def size(count: float) -> str:
    """`1.5 GiB`."""
    for unit, name in ((1 << 40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"
