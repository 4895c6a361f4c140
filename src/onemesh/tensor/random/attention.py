"""Attention dropout on a GPU's fused kernels, keyed by row.

Those kernels draw inside, from a counter that starts at the generator's offset and grows with the row. So
starting it where this rank's first row would be gives one device's masks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from onemesh._torch import compiler, dispatch_modes
from onemesh._torch.patches import Patches
from onemesh.tensor.context import context
from onemesh.tensor.random import aten_kernels, stream
from onemesh.tensor.sharded import Sharded

Tensor = torch.Tensor
FLASH, EFFICIENT, CUDNN = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)

_FILLS_A_GPU = 1 << 14  # queries of all heads: a tile of 128 for each of an H100's multiprocessors


def counters_per_row(backend: SDPBackend, query: Tensor, key: Tensor) -> int:
    """How far a kernel's counter moves from one entry of dim 0 to the next."""
    return query.shape[1] * (32 if backend == FLASH else query.shape[2] * key.shape[2])


def rows_per_call(backend: SDPBackend, counters: int) -> int:
    """A kernel counts the rows of one call in 32 bits. How cuDNN counts them is not documented."""
    return 1 if backend == CUDNN else max((2**31 - 1) // counters, 1)


def install(patches: Patches) -> None:
    patches.wrap(torch.nn.functional, "scaled_dot_product_attention", compiler.except_while_tracing(attend))


def attend(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Fused attention draws its dropout inside the kernel, whose counter must start at this rank's rows."""
    run = functools.partial(original, query, key, value, attn_mask, dropout_p, is_causal, **options)
    given: Any = query, key, value, attn_mask
    if not (dropout_p and query.is_cuda and aten_kernels.is_ours()) or any(
        type(each) is Sharded for each in given
    ):
        return run()
    backend = None
    if query.ndim == key.ndim == value.ndim == 4:
        rows = max(len(query), len(key), len(value))
        given = (*(x.expand(rows, -1, -1, -1) for x in (query, key, value)), attn_mask)
        backend = choose(
            list(map(_as_autocast_would, given)), dropout_p, is_causal, options.get("enable_gqa", False)
        )
    if backend is not None:
        by_rows = all(list(dims) == [0] for _, _, dims in stream.running.shards)
        with dispatch_modes.uncounted():
            fuses = by_rows and proves_itself(backend, query.device, original)
        if fuses and not counters_per_row(backend, query, key) % 4:
            piece, call = (
                stream.piece(given[0].shape),
                functools.partial(original, dropout_p=dropout_p, is_causal=is_causal, **options),
            )
            return by_row(call, backend, given, piece.key, piece.offsets[0])
        context.warn(
            "attention", "this attention's dropout takes the math kernel, so that it is the same on any ranks"
        )
    with sdpa_kernel(SDPBackend.MATH):
        return run()


def by_row(call: Callable[..., Tensor], backend: SDPBackend, given: Any, seed: int, rows: Any) -> Tensor:
    """`call(query, key, value, mask)` on some `rows` of the whole batch: their numbers, or the first."""
    query, key, _, mask = given
    each, found = counters_per_row(backend, query, key), []
    numbers = np.arange(len(query)) + rows if isinstance(rows, int) else rows
    most = rows_per_call(backend, each)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    calls = [run[at : at + most] for run in runs for at in range(0, len(run), most)]
    has_rows = [True, True, True, mask is not None and mask.ndim == 4 and len(mask) > 1]
    pieces = [
        x.split(list(map(len, calls))) if cut and calls[1:] else [x] * len(calls)
        for x, cut in zip(given, has_rows, strict=True)
    ]
    for run, *tensors in zip(calls, *pieces, strict=True):
        with drawing_from(query.device, seed, int(run[0]) * each), sdpa_kernel(backend):
            found.append(call(*tensors))
    return torch.cat(found) if found[1:] else found[0]


def _as_autocast_would(tensor: Tensor | None) -> Tensor | None:
    """A stand-in with the dtype and the layout that the kernel would get."""
    if tensor is None or not (torch.is_autocast_enabled("cuda") and tensor.is_floating_point()):
        return tensor
    return tensor if tensor.dtype == torch.float64 else tensor.to(torch.get_autocast_dtype("cuda"))


def choose(tensors: list[Any], rate: float, causal: bool, grouped: bool) -> SDPBackend | None:
    """The fused kernel that takes these arguments, and that the script has not turned off."""
    if any(type(each) is not Tensor or each.is_nested for each in tensors[:3]):
        return None
    arguments = cuda.SDPAParams(*tensors, rate, causal, grouped)  # type: ignore[call-arg]
    query = tensors[0]
    large = query.ndim == 4 and query.shape[1] * query.shape[2] >= _FILLS_A_GPU
    if (
        large
        and torch.cuda.get_device_capability(query.device)[0] == 9
        and cuda.can_use_cudnn_attention(arguments)
    ):
        return CUDNN
    if cuda.can_use_flash_attention(arguments):
        return FLASH
    return EFFICIENT if cuda.can_use_efficient_attention(arguments) else None


@contextlib.contextmanager
def drawing_from(device: torch.device, seed: int, offset: int) -> Iterator[None]:
    generator = torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed(seed).set_offset(offset)
    try:
        yield
    finally:
        generator.set_state(state)


@functools.cache
def proves_itself(backend: SDPBackend, device: torch.device, attend: Callable[..., Tensor]) -> bool:
    """Whether three rows together get the masks that one and two get apart, and each row has its own."""
    shape, found = (3, 2, 160, 64), []
    x = torch.linspace(0, 999, 160 * 64, device=device).sin().view(160, 64).expand(shape).half().contiguous()
    try:
        for start, stop in (0, 3), (0, 1), (1, 3):
            with torch.autocast("cuda", enabled=False):
                given = *[x[start:stop]] * 3, None
                found.append(by_row(functools.partial(attend, dropout_p=0.5), backend, given, 1, 5 + start))
    except RuntimeError:
        return False
    together, apart = found[0], torch.cat(found[1:])
    return torch.allclose(together, apart, atol=2e-3) and not torch.allclose(apart[0], apart[1], atol=2e-2)
