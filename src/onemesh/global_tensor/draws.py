"""Random operators. Each element's number is keyed by its global coordinates, so no layout changes it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onemesh._torch import dtensor
from onemesh._torch.dtensor import Op
from onemesh.errors import ExactnessWarning, InvalidArgumentError
from onemesh.global_tensor import execution, network
from onemesh.global_tensor.calls import base_name, by_name
from onemesh.global_tensor.core import GlobalTensor, piece_of, wrap
from onemesh.global_tensor.layouts import Layout
from onemesh.global_tensor.sbp import partial_sum
from onemesh.tensor.random import noise, samplers

Numbers = Callable[[noise.Source, Sequence[int], torch.dtype, torch.device], torch.Tensor]
"""Makes a piece from its bits, its shape, a dtype and a device."""


def draw(
    like: Layout, numbers: Numbers, generator: Any = None, dtype: torch.dtype | None = None
) -> GlobalTensor:
    """A random tensor that is split as `like`."""
    layout, key = like.fresh(dtype), _key(like, generator)
    if 0 in layout.piece_shape:
        return wrap(layout.nothing(), layout)
    piece = numbers(noise.Piece(key, layout.offsets), layout.piece_shape, layout.dtype, layout.mesh.device)
    return wrap(layout.conform(piece), layout)


def _key(like: Layout, generator: torch.Generator | None) -> int:
    """All ranks advance their generators. The first member's number counts, as they may be seeded apart."""
    generator = generator or torch.default_generator
    mine = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
    return network.first_members(mine, like.mesh, "random numbers")


def random(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Any operator that draws random numbers."""
    name, named = base_name(op), by_name(op, args, kwargs)
    x, generator = args[0], named.get("generator")
    if name == "native_dropout":
        keep = 1.0 if named["train"] is False else 1 - named["p"]
        mask = _fill(_blank(x, torch.bool), "bernoulli_.float", [keep], None)
        return (x * mask).mul_(1 / keep if keep else 0.0), mask
    if named.get("dropout_p", named.get("dropout")) == 0 or named.get("train") is False:
        return execution.run(op, args, kwargs)
    value = _keyed(op, args, named) if isinstance(x, GlobalTensor) and "out" not in named else None
    if value is None:
        return _seeded(op, args, kwargs, generator)
    return x.copy_(value) if value is not x and _is_in_place(op) else value


def _is_in_place(op: Op) -> bool:
    return dtensor.schema(op).name.endswith("_")


def _keyed(op: Op, args: Sequence[Any], named: dict[str, Any]) -> torch.Tensor | None:
    x, name, generator = args[0], base_name(op), named.get("generator")
    layout, dtype = x._layout, named.get("dtype") or x._layout.dtype
    if name in ("rand_like", "randn_like") and dtype.is_floating_point:
        return draw(layout, noise.uniform if name == "rand_like" else noise.normal, generator, dtype)
    if name == "bernoulli" and isinstance(p := named.get("p", x), torch.Tensor):
        points = draw(layout, noise.uniform, generator, torch.promote_types(p.dtype, torch.float32))
        return (points < p).to(dtype)
    _, dot, overload = op.name().partition(".")
    sampler = "bernoulli_.float" if name == "bernoulli" else f"{name}_{dot}{overload}"
    if sampler not in samplers.FILLS:
        return None
    target = x if _is_in_place(op) and partial_sum not in layout.sbp else _blank(x, dtype)
    return _fill(target, sampler, args[1:], generator)


def _blank(like: GlobalTensor, dtype: torch.dtype) -> GlobalTensor:
    layout = like._layout.fresh(dtype)
    piece = torch.empty_strided(
        layout.piece_shape, layout.piece_stride, dtype=dtype, device=layout.mesh.device
    )
    return wrap(piece, layout)


def _fill(x: GlobalTensor, sampler: str, args: Sequence[Any], generator: Any) -> GlobalTensor | None:
    """`x`, filled; None if the sampler refuses. A rank without elements asks it too, to answer alike."""
    if sampler == "bernoulli_.float" and args and not 0 <= args[0] <= 1:
        raise InvalidArgumentError(f"a probability must be in [0, 1], but got {args[0]}")
    piece = piece_of(x)
    where = noise.Piece(_key(x._layout, generator), x._layout.offsets or ())
    if samplers.FILLS[sampler](where, None, piece, *args) is NotImplemented:
        return None
    x._after_write()
    return x


def _seeded(op: Op, args: Sequence[Any], kwargs: dict[str, Any], generator: Any) -> Any:
    """Run an operator that draws for itself: whole, from one seed on all ranks."""
    layout = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, GlobalTensor))._layout
    key = _key(layout, generator)
    fused = "attention" in base_name(op) and not layout.is_whole
    if fused:  # gathering would undo all that fused attention saves
        key = noise.key(key, *layout.offsets)
        warnings.warn(
            "dropout inside fused attention draws masks that depend on the layout; for the same masks on any "
            "number of ranks, run it under `sdpa_kernel(SDPBackend.MATH)`",
            ExactnessWarning,
            stacklevel=1,
        )
    names = list(by_name(op, (), {}))
    if "generator" in names:  # an `om.Run` leaves a draw alone only if it names its generator
        own, at = torch.Generator(layout.mesh.device).manual_seed(key), names.index("generator")
        if at < len(args):
            return execution.run(op, [*args[:at], own, *args[at + 1 :]], kwargs, by_rule=False)
        return execution.run(op, args, {**kwargs, "generator": own}, by_rule=False)
    with _seed(layout.mesh.device, key):
        return execution.run(op, args, kwargs, by_rule=fused)


@contextlib.contextmanager
def _seed(device: torch.device, key: int) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.manual_seed(key)
        yield
