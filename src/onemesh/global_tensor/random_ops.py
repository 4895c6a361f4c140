"""Random operators. Each element's number is keyed by its global coordinates, so no layout changes it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from onemesh._torch.operators import Op, arguments, describe
from onemesh.errors import ExactnessWarning, InvalidArgumentError
from onemesh.global_tensor import network
from onemesh.global_tensor.core import GlobalTensor, mark_written, piece_of
from onemesh.global_tensor.meshes import Mesh
from onemesh.global_tensor.op_runner import run
from onemesh.global_tensor.sbp import partial_sum
from onemesh.tensor.random import noise, samplers

_IN_PLACE_FORMS = {"rand_like": "uniform_", "randn_like": "normal_", "bernoulli": "bernoulli_.float"}


def random(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator that draws random numbers: on the pieces if it fills a tensor, and otherwise whole."""
    name, named = describe(op).name, describe(op).arguments | arguments(op, args, kwargs)
    x, generator, in_place = args[0], named.get("generator"), "self" in describe(op).written
    if name == "native_dropout":
        keep = 1.0 if named["train"] is False else 1 - named["p"]
        mask = _fill(torch.empty_like(x, dtype=torch.bool), "bernoulli_.float", [keep], None)
        return (x * mask).mul_(1 / keep if keep else 0.0), mask
    if named.get("dropout_p", named.get("dropout")) == 0 or named.get("train") is False:
        return run(op, args, kwargs)
    if not isinstance(x, GlobalTensor) or "out" in named:
        return _seeded(op, args, kwargs, generator)

    _, dot, overload = op.name().partition(".")
    sampler, value = _IN_PLACE_FORMS.get(name, f"{name}_{dot}{overload}"), None
    if name == "bernoulli" and isinstance(p := named.get("p", x), torch.Tensor):
        points = torch.empty_like(x, dtype=torch.promote_types(p.dtype, torch.float32))
        value = (_fill(points, "uniform_", (), generator) < p).to(x.dtype)
    elif sampler in samplers.FILLS:
        target = x if in_place and partial_sum not in x.sbp else torch.empty_like(x, dtype=named.get("dtype"))
        value = _fill(target, sampler, args[1:], generator)
    if value is None:
        return _seeded(op, args, kwargs, generator)
    return x.copy_(value) if in_place and value is not x else value


def _key(mesh: Mesh, generator: torch.Generator | None) -> int:
    """All ranks advance their generators. The first member's number counts, as they may be seeded apart."""
    generator = generator or torch.default_generator
    mine = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
    return network.from_first_member(mine, mesh, "random numbers")


def _fill(x: Any, sampler: str, args: Sequence[Any], generator: Any) -> Any:
    """`x`, filled; None if the sampler refuses. A rank without elements asks it too, to answer alike."""
    if sampler == "bernoulli_.float" and args and not 0 <= args[0] <= 1:
        raise InvalidArgumentError(f"a probability must be in [0, 1], but got {args[0]}")
    where = noise.Piece(_key(x._layout.mesh, generator), x._layout.offsets)
    if samplers.FILLS[sampler](where, None, piece_of(x), *args) is NotImplemented:
        return None
    mark_written(x)
    return x


def _seeded(op: Op, args: Sequence[Any], kwargs: dict[str, Any], generator: Any) -> Any:
    """Run an operator that draws for itself: whole, from one seed on all ranks."""
    layout = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, GlobalTensor))._layout
    key = _key(layout.mesh, generator)
    fused = "attention" in describe(op).name and not layout.is_whole
    if fused:  # gathering would undo all that fused attention saves
        key = noise.key(key, *layout.offsets)
        warnings.warn(
            "dropout inside fused attention draws masks that depend on the layout; for the same masks on any "
            "number of ranks, run it under `sdpa_kernel(SDPBackend.MATH)`",
            ExactnessWarning,
            stacklevel=1,
        )
    names = list(describe(op).arguments)
    if "generator" in names:  # an `om.Run` leaves a draw alone only if it names its generator
        own, at = torch.Generator(layout.mesh.device).manual_seed(key), names.index("generator")
        if at < len(args):
            return run(op, [*args[:at], own, *args[at + 1 :]], kwargs, by_rule=False)
        return run(op, args, {**kwargs, "generator": own}, by_rule=False)
    device = layout.mesh.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.manual_seed(key)
        return run(op, args, kwargs, by_rule=fused)
