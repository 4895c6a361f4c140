"""Put keyed numbers in the place of torch's random kernels, so that draws inside C++ are keyed too.

One rank holds plain tensors, and so has no rules to do that. Outside a step, torch's own kernels run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onemesh._torch.patches import Patches
from onemesh.tensor.context import context
from onemesh.tensor.microbatch import changed
from onemesh.tensor.random import fused, noise, samplers, stream
from onemesh.tensor.random.samplers import Kernel


def install(patches: Patches, device: torch.device) -> None:
    """Dropout and its kin draw inside C++, so only a kernel can make their numbers the same on any ranks."""
    for backend in {"CPU", device.type.upper()} & {"CPU", "CUDA"}:
        kernels: dict[str, Callable[..., Any]] = {"randperm.generator_out": _permute}
        kernels |= {name: functools.partial(sample, name) for name in samplers.SAMPLERS}
        kernels |= {name: functools.partial(_compose, name) for name in samplers.COMPOSITES}
        patches.kernels(kernels | ({"native_dropout": _dropout} if backend == "CUDA" else {}), [backend])


def is_ours(*args: Any, **kwargs: Any) -> bool:
    """Whether a draw is keyed. One with a generator is not, nor one that a CUDA graph would repeat."""
    if not stream.is_keyed() or any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values())):
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def _inside() -> Iterator[None]:
    stream.running.inside = True
    try:
        yield
    finally:
        stream.running.inside = False


def sample(operator: str, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Run an operator of `samplers.SAMPLERS`."""
    x = args[0]
    if not (is_ours(*args, **kwargs) and x.numel()):
        return kernel(*args, **kwargs)
    shape = (*x.shape[:-1], args[1]) if operator == "multinomial" and args[2:] and args[2] else x.shape
    piece = stream.piece(shape)
    fuses = (
        x.is_cuda and operator in samplers.FILLS and not x.is_complex() and fused.fits(piece, shape, x.device)
    )
    with _inside():
        result = samplers.SAMPLERS[operator](fused.Fused(piece) if fuses else piece, kernel, *args)
        if result is NotImplemented:
            result = kernel(*args, generator=samplers.generator(piece, x.device))
            if operator == "binomial" and context.part is not None and context.part.checks:
                raise changed("each would draw the same binomial numbers", more="add up Bernoulli draws; or ")
    return result


def _compose(operator: str, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    if not is_ours(*args, **kwargs):
        return kernel(*args, **kwargs)
    result = samplers.COMPOSITES[operator](*args, **{k: v for k, v in kwargs.items() if k != "generator"})
    return kernel(*args, **kwargs) if result is NotImplemented else result


def _permute(kernel: Kernel, n: int, *, generator: Any, out: torch.Tensor) -> Any:
    if not is_ours(generator):
        return kernel(n, generator=generator, out=out)
    if context.part is not None:
        context.part.shuffles(n)
    own = samplers.generator(noise.Piece(stream.next_key()), out.device)
    with _inside():
        return kernel(n, generator=own, out=out)


def _dropout(kernel: Kernel, x: torch.Tensor, p: float, train: bool | None) -> Any:
    """`native_dropout` on a GPU, as one kernel where that can be."""
    if not is_ours() or train is False or p == 1 or not x.numel():
        return kernel(x, p, train)
    piece = stream.piece(x.shape)
    if x.is_floating_point() and fused.fits(piece, x.shape, x.device):
        out, mask = fused.Fused(piece).dropout(x.contiguous(), p)
        out = out if x.is_contiguous() else torch.empty_like(x).copy_(out)
    else:
        mask = piece.below(noise.threshold(1 - p), x.shape, x.device).bool()
        out = (x * mask).mul_(1 / (1 - p))
    return out, mask
