"""The GPUs that `--gpu` names, and how sizes and speeds are written. Imports no torch."""

import difflib
import re
from dataclasses import dataclass

from onemesh.errors import InvalidArgumentError

MIB, GIB = 1 << 20, 1 << 30
PER_MACHINE = 8
MARGIN = 0.05  # of the memory: how far a fit is off on most published peaks
# Outside torch's allocator: CUDA's context with what cuBLAS keeps, and each NCCL group that is used. Both
# vary with the driver and the network.
CONTEXT, NCCL = GIB, int(0.7 * GIB)
# How far a step's time is off on the published runs of docs/benchmarks.md, at the median and at worst.
TIME_ERRORS, COMPARED = (0.04, 0.23), ("a100", "a100-40gb", "h100")


@dataclass(frozen=True)
class DataSheet:
    """How fast a GPU is. Speeds are in FLOP or bytes a second, and those of links for one direction.

    Attributes:
        half: The peak of its tensor cores in half precision, without sparsity, summing in float32.
        single: The peak in float32.
        products: The share of a peak that large matrix products sustain within its power limit.
        attention: The share that flash attention's forward sustains.
        memory: Its memory's bandwidth.
        link: To the other GPUs of its machine.
        host: To the host.
        network: Its usual share of a machine's network.
        major: Of its compute capability.
    """

    half: float
    single: float
    products: float
    attention: float
    memory: float
    link: float
    host: float
    network: float
    major: int

    def peak(self, precision: str) -> float:
        if precision == "float64":  # the cards with NVLink are those that are made for it
            return self.single / (2 if self.link > self.host else 64)
        cores = {"float16": 1, "bfloat16": 1, "tf32": 0.5, "float8": 2} if self.major >= 8 else {"float16": 1}
        return self.half * cores[precision] if precision in cores else self.single


# The GiB that CUDA offers, rounded down; the compute capability; and a `DataSheet`, in TFLOP/s, GB/s and, for
# the network, Gb/s. Without NVLink, GPUs reach each other through the host, at half its link's speed.
_KNOWN: dict[str, tuple[float, tuple[int, int], tuple[float, ...]]] = {
    "b200": (178.3, (10, 0), (2250, 75, 0.65, 0.3, 7700, 900, 64, 400)),
    "h200": (139.7, (9, 0), (989, 67, 0.68, 0.3, 4800, 450, 64, 400)),
    "h100-nvl": (93.0, (9, 0), (835, 60, 0.6, 0.3, 3900, 32, 64, 100)),
    "h100": (79.1, (9, 0), (989, 67, 0.68, 0.3, 3350, 450, 64, 400)),
    "a100": (79.1, (8, 0), (312, 19.5, 0.8, 0.55, 2039, 300, 32, 200)),
    "a100-40gb": (39.3, (8, 0), (312, 19.5, 0.8, 0.55, 1555, 300, 32, 200)),
    "a6000": (47.4, (8, 6), (155, 38.7, 0.75, 0.5, 768, 16, 32, 12.5)),
    "a40": (44.3, (8, 6), (150, 37.4, 0.75, 0.5, 696, 16, 32, 12.5)),
    "l40s": (44.3, (8, 9), (362, 91.6, 0.6, 0.45, 864, 16, 32, 12.5)),
    "a10g": (21.9, (8, 6), (70, 35, 0.9, 0.7, 600, 16, 32, 12.5)),
    "l4": (21.9, (8, 9), (121, 30.3, 0.5, 0.4, 300, 16, 32, 12.5)),
    "rtx5090": (31.3, (12, 0), (210, 105, 0.9, 0.7, 1792, 32, 64, 12.5)),
    "rtx4090": (23.5, (8, 9), (165, 82.6, 0.9, 0.7, 1008, 16, 32, 12.5)),
    "rtx3090": (23.5, (8, 6), (71, 35.6, 0.9, 0.7, 936, 16, 32, 12.5)),
    "v100-32gb": (31.7, (7, 0), (125, 15.7, 0.75, 0.45, 900, 150, 16, 12.5)),
    "v100": (15.7, (7, 0), (125, 15.7, 0.75, 0.45, 900, 150, 16, 12.5)),
    "t4": (14.5, (7, 5), (65, 8.1, 0.45, 0.3, 320, 8, 16, 12.5)),
}
_UNITS = (1e12, 1e12, 1, 1, 1e9, 1e9, 1e9, 1e9 / 8)
_SPELLINGS = {re.sub(r"\W|rtx", "", name): name for name in _KNOWN}
_SPELLINGS |= {"h10080gb": "h100", "a10080gb": "a100", "v10016gb": "v100", "a10": "a10g"}


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU: its name, its bytes of memory, its compute capability, and its speeds if known."""

    name: str
    capacity: int
    capability: tuple[int, int] = (9, 0)
    sheet: DataSheet | None = None


def named(text: str) -> Gpu:
    """The GPU of a name such as `h100`, or of a size such as `24GiB`. As on a GPU's box, GB means GiB."""
    plain = text.strip().lower()
    if size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mg])i?b", plain):
        capacity = int(float(size[1]) * (MIB if size[2] == "m" else GIB))
        if capacity:
            return Gpu(f"GPU of {size[1]} {size[2].upper()}iB", capacity)
    name = _SPELLINGS.get(re.sub(r"[\W_]|rtx|nvidia|geforce|tesla|sxm\d?|hbm\de?", "", plain))
    if name is None:
        close = difflib.get_close_matches(plain, _KNOWN, 1, cutoff=0.8)  # an h800 is no misspelt h200
        guess = f"did you mean {close[0]}? " if close else ""
        raise InvalidArgumentError(
            f"--gpu takes a GPU's name, or a size such as 24GiB, but got {text!r}",
            hint=f"{guess}The names are {', '.join(_KNOWN)}",
        )
    gibs, capability, figures = _KNOWN[name]
    speeds = [figure * unit for figure, unit in zip(figures, _UNITS, strict=True)]
    return Gpu(name, int(gibs * GIB), capability, DataSheet(*speeds, major=capability[0]))  # type: ignore[misc, arg-type]


def bandwidth(text: str) -> float:
    """The bytes a second of `400Gb/s`, `400 Gbps` or `50GB/s`."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?([MGT])(b|bit|B)(?:/s|ps)", text.strip())
    if not (found and float(found[1])):
        raise InvalidArgumentError(
            f"--network takes one GPU's share, such as 400Gb/s or 50GB/s, but got {text!r:.80}",
            hint="b is for bits and B for bytes; divide a machine's figure by its GPUs",
        )
    return float(found[1]) * {"M": 1e6, "G": 1e9, "T": 1e12}[found[2]] / (1 if found[3] == "B" else 8)


def size(count: float) -> str:
    """`1.5 GiB`."""
    for unit, name in ((1 << 40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count:.0f} B"
