"""torch's random operators, written over keyed numbers.

Each takes the source of its bits, the operator's own kernel and its arguments. It returns NotImplemented
for arguments that it does not serve, which the kernel then gets, to draw for or to refuse.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from onemesh.tensor.random import noise
from onemesh.tensor.random.noise import Piece, Source

Kernel = Callable[..., Any]


def generator(draw: Piece, device: torch.device) -> torch.Generator:
    """A generator of torch's for the draw, which must be whole."""
    return torch.Generator(device).manual_seed(draw.key)


def _unit(draw: Source, like: torch.Tensor) -> torch.Tensor:
    return noise.uniform(draw, like.shape, _wide(like), like.device)


def _standard(draw: Source, like: torch.Tensor) -> torch.Tensor:
    return noise.normal(draw, like.shape, _wide(like), like.device)


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _is_at_hand(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values can be checked without waiting for a GPU."""
    return tensor.device.type == "cpu" and type(tensor) is torch.Tensor


def _bernoulli(draw: Source, kernel: Kernel, x: torch.Tensor, p: float = 0.5) -> Any:
    if not 0 <= p <= 1:
        return NotImplemented
    return x.fill_(1) if p == 1 else x.copy_(draw.below(noise.threshold(p), x.shape, x.device))


def _bernoulli_each(draw: Source, kernel: Kernel, x: torch.Tensor, p: torch.Tensor) -> Any:
    if _is_at_hand(p) and not ((p >= 0) & (p <= 1)).all():
        return NotImplemented
    return x.copy_(noise.uniform(draw, x.shape, _wide(p), x.device) < p.to(x.device))


def _uniform(draw: Source, kernel: Kernel, x: torch.Tensor, low: float = 0, high: float = 1) -> Any:
    if not (0 <= high - low < math.inf and (x.is_floating_point() or x.is_complex())):
        return NotImplemented
    real = torch.view_as_real(x) if x.is_complex() else x
    if (low, high) == (0, 1):
        real.copy_(noise.uniform(draw, real.shape, real.dtype, x.device))
    else:
        real.copy_(_unit(draw, real).mul_(high - low).add_(low))
        real.masked_fill_(real >= high, low)  # rounding may reach the open end
    return x


def _normal(draw: Source, kernel: Kernel, x: torch.Tensor, mean: float = 0, std: float = 1) -> Any:
    if not (std >= 0 and (x.is_floating_point() or x.is_complex())):
        return NotImplemented
    if x.is_complex():
        _normal(draw, kernel, torch.view_as_real(x), mean, std / 2**0.5)
        return x
    values = _standard(draw, x)
    return x.copy_(values if (mean, std) == (0, 1) else values.mul_(std).add_(mean))


def _exponential(draw: Source, kernel: Kernel, x: torch.Tensor, rate: float = 1) -> Any:
    if not (rate > 0 and x.is_floating_point()):
        return NotImplemented
    # Never 0, since sampling by argmax divides by it.
    return x.copy_(_unit(draw, x).neg_().log1p_().clamp_(max=-(2.0**-24)).div_(-rate))


def _cauchy(draw: Source, kernel: Kernel, x: torch.Tensor, median: float = 0, sigma: float = 1) -> Any:
    if not (sigma > 0 and x.is_floating_point()):
        return NotImplemented
    return x.copy_(_unit(draw, x).sub_(0.5).mul_(math.pi).tan_().mul_(sigma).add_(median))


def _log_normal(draw: Source, kernel: Kernel, x: torch.Tensor, mean: float = 1, std: float = 2) -> Any:
    if not (std > 0 and x.is_floating_point()):
        return NotImplemented
    return x.copy_(_standard(draw, x).mul_(std).add_(mean).exp_())


def _geometric(draw: Source, kernel: Kernel, x: torch.Tensor, p: float) -> Any:
    if not 0 < p < 1:
        return NotImplemented
    return x.copy_(_unit(draw, x).neg_().log1p_().div_(math.log1p(-p)).floor_().add_(1))


def _between(draw: Source, kernel: Kernel, x: torch.Tensor, low: int, high: int | None) -> Any:
    if x.is_floating_point():
        largest = round(2 / torch.finfo(x.dtype).eps)
        least = -largest
    elif x.is_complex():
        return NotImplemented
    else:
        least, largest = (
            (0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
    high = largest + 1 if high is None else high
    if not least <= low < high <= largest + 1:
        return NotImplemented
    return x.copy_(noise.integers(draw, low, high, x.shape, x.device))


def _multinomial(
    draw: Piece, kernel: Kernel, weights: torch.Tensor, count: int, replacement: bool = False
) -> Any:
    result = kernel(weights, count, replacement, generator=generator(draw, weights.device))  # checks them
    if not replacement:
        waits = _exponential(draw, kernel, torch.empty_like(weights, dtype=_wide(weights)))
        return (weights / waits).topk(count).indices
    bounds = weights.double().cumsum(-1)
    points = noise.uniform(draw, result.shape, torch.float64, weights.device)
    return torch.searchsorted(bounds, points * bounds[..., -1:], right=True).clamp_(max=weights.shape[-1] - 1)


def _gamma(draw: Piece, kernel: Kernel, shapes: torch.Tensor) -> Any:
    if not shapes.is_floating_point():
        return NotImplemented
    return _log_gamma(draw, shapes).exp().to(shapes.dtype).clamp_(min=torch.finfo(shapes.dtype).tiny)


def _dirichlet(draw: Piece, kernel: Kernel, shapes: torch.Tensor) -> Any:
    if not shapes.is_floating_point():
        return NotImplemented
    limits = torch.finfo(shapes.dtype)
    return _log_gamma(draw, shapes).softmax(-1).to(shapes.dtype).clamp_(limits.tiny, 1 - limits.eps / 2)


def _log_gamma(draw: Piece, shapes: torch.Tensor) -> torch.Tensor:
    """By Marsaglia and Tsang's method. A try fails 5% of the time at most, so all of them do once in 1e9."""
    shapes, tries = shapes.detach().double(), 7
    stacked = Piece(draw.key, (0, *draw.offsets))
    units = noise.uniform(stacked, (2 * tries + 1, *shapes.shape), torch.float64, shapes.device)
    d, normals = shapes + 2 / 3, torch.special.ndtri(units[:tries])
    logs = 3 * torch.log1p(normals / (9 * d).sqrt())
    accepted = units[tries:-1].log() < normals.square() / 2 + d * (logs - logs.expm1())
    first = logs.nan_to_num().gather(0, accepted.int().argmax(0, keepdim=True))[0]
    return d.log() + first + units[-1].log() / shapes


def _poisson(draw: Piece, kernel: Kernel, rates: torch.Tensor) -> Any:
    """The least count whose distribution function reaches a uniform number, by bisection."""
    if not rates.is_floating_point() or not bool(((rates >= 0) & rates.isfinite()).all()):
        return NotImplemented
    means = rates.detach().double()
    units, reach = noise.uniform(draw, means.shape, torch.float64, means.device), 9 * means.sqrt() + 20
    low = (means - reach).floor_().clamp_(min=0)
    for power in reversed(range(int(2 * reach.max()).bit_length())):
        low += (torch.special.gammaincc(low + 2**power, means) < units) * 2**power
    return low.to(rates.dtype)


def _binomial(draw: Piece, kernel: Kernel, *tensors: torch.Tensor) -> Any:
    """It has no rule, so its tensors are whole, and torch's kernel draws."""
    return NotImplemented


# Operators that fill their only tensor element by element, so that any piece of it can be filled alone.
FILLS: dict[str, Callable[..., Any]] = {
    "bernoulli_.float": _bernoulli,
    "uniform_": _uniform,
    "normal_": _normal,
    "exponential_": _exponential,
    "cauchy_": _cauchy,
    "log_normal_": _log_normal,
    "geometric_": _geometric,
    "random_.from": _between,
    "random_.to": lambda draw, kernel, x, high: _between(draw, kernel, x, 0, high),
    "random_": lambda draw, kernel, x: _between(draw, kernel, x, 0, None),
}

# Operators whose first argument has the shape of the draw.
SAMPLERS: dict[str, Callable[..., Any]] = {
    **FILLS,
    "bernoulli_.Tensor": _bernoulli_each,
    "multinomial": _multinomial,
    "poisson": _poisson,
    "binomial": _binomial,
    "_standard_gamma": _gamma,
    "_sample_dirichlet": _dirichlet,
}


def _normal_each(mean: Any, std: Any = 1.0, out: torch.Tensor | None = None) -> Any:
    if isinstance(std, torch.Tensor) and _is_at_hand(std) and not (std >= 0).all():
        return NotImplemented
    tensors = torch.broadcast_tensors(*(t for t in (mean, std) if isinstance(t, torch.Tensor)))
    return _into(out, tensors[0].new_empty(tensors[0].shape).normal_().mul_(std).add_(mean))


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or p == 1:
        return NotImplemented
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return (x * mask).mul_(1 / (1 - p)), mask


def _rrelu(
    x: torch.Tensor, slopes: torch.Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> Any:
    if not training:
        return NotImplemented
    return x * slopes.copy_(torch.empty_like(x).uniform_(low, high).masked_fill_(x > 0, 1))


def _rrelu_in_place(x: torch.Tensor, *args: Any) -> Any:
    result = _rrelu(x, *args)
    return result if result is NotImplemented else x.copy_(result)


def _into(out: torch.Tensor | None, values: torch.Tensor) -> torch.Tensor:
    return values if out is None else out.resize_(values.shape).copy_(values)


# Operators whose kernels draw by themselves, written over the ones above.
COMPOSITES: dict[str, Callable[..., Any]] = {
    **{
        f"normal.{kinds}{out}": _normal_each
        for kinds in ("Tensor_float", "float_Tensor", "Tensor_Tensor")
        for out in ("", "_out")
    },
    "bernoulli.out": lambda p, out: out.resize_(p.shape).bernoulli_(p),
    "multinomial.out": lambda *args, out: _into(out, torch.multinomial(*args)),
    "native_dropout": _dropout,
    "rrelu_with_noise": _rrelu,
    "rrelu_with_noise_": _rrelu_in_place,
}

# Operators that make a tensor and fill it. Their kernels call the ones above, but a tracer runs no kernels.
FACTORIES: dict[str, Callable[..., Any]] = {
    "rand": lambda size, **like: torch.empty(size, **like).uniform_(),
    "randn": lambda size, **like: torch.empty(size, **like).normal_(),
    "randint": lambda high, size, **like: FACTORIES["randint.low"](0, high, size, **like),
    "randint.low": lambda low, high, size, **like: torch.empty(
        size, **{"dtype": torch.int64, **like}
    ).random_(low, high),
    "normal.float_float": lambda mean, std, size, **like: torch.empty(size, **like).normal_(mean, std),
    "rand_like": lambda x, **like: torch.empty_like(x, **like).uniform_(),
    "randn_like": lambda x, **like: torch.empty_like(x, **like).normal_(),
    "randint_like": lambda x, high, **like: torch.empty_like(x, **like).random_(0, high),
    "randint_like.low_dtype": lambda x, low, high, **like: torch.empty_like(x, **like).random_(low, high),
    "bernoulli": lambda p: torch.empty_like(p).bernoulli_(p),
    "bernoulli.p": lambda x, p: torch.empty_like(x).bernoulli_(p),
}
