"""The frozen weights that `trainable_only` leaves out. Their fingerprints let a load notice another base."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from onemesh._util.wording import some
from onemesh.errors import CheckpointError
from onemesh.state.checkpoint import save_planner
from onemesh.state.checkpoint.all_ranks import AllRanks

LeftOut = dict[str, tuple[torch.Tensor, str | None]]
"""By key, a live weight that a save left out, and the fingerprint that it had then, if any."""

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SLAB = 1 << 22  # elements; a sum may first copy them as int64


def pop(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Take the parameters that do not train out of a module's state dict, and return them."""
    keys = [key for key, each in state.items() if isinstance(each, nn.Parameter) and not each.requires_grad]
    return {key: state.pop(key) for key in keys}


def fingerprints(ranks: AllRanks, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """The sum of each tensor's bit patterns, which is the same however it is sharded.

    A tensor whose values are not plain bytes gets none.
    """
    job = ranks.job

    def mine() -> dict[str, int]:
        plain = {key: each for key, each in tensors.items() if not save_planner.why_not_storable(job, each)}
        parts = save_planner.my_parts(job, plain)
        return {key: sum(_bit_sum(part.view) for part in parts.get(key, ())) for key in plain}

    def add(sums: list[dict[str, int]]) -> dict[str, int]:
        keys = (key for key in sums[0] if all(key in each for each in sums))
        return {key: sum(each[key] for each in sums) % 2**64 for key in keys}

    return {key: f"{total:016x}" for key, total in job.fold(ranks.run(mine), add, ranks.kind).items()}


def require_same_base(ranks: AllRanks, path: object, left_out: LeftOut, *, any_base: bool) -> None:
    """Raise if weights that a checkpoint lacks have changed. With `any_base`, frozen ones only warn."""
    differing, unknown = changed(ranks, left_out)
    if training := [key for key in differing if left_out[key][0].requires_grad]:
        raise CheckpointError(
            f"{_other_base(path, training)}, and which are trainable here",
            hint="nothing was loaded; load those weights first, or freeze them to keep them as they are",
        )
    if differing and not any_base:
        raise CheckpointError(
            _other_base(path, differing),
            hint="nothing was loaded; load the same base before `run.resume`. To go on with another, "
            "call `run.load(path, state, run_state=True)` in its place, once",
        )
    warn_of_other_base(ranks, path, differing)
    if training := [key for key in unknown if left_out[key][0].requires_grad]:
        message = f"{path} leaves out {some(training)}, which are trainable here and were not loaded"
        ranks.warn(message, always=True)


def changed(ranks: AllRanks, left_out: LeftOut) -> tuple[list[str], list[str]]:
    """The keys whose fingerprints differ now, and those that have none to compare."""
    found = fingerprints(ranks, {key: live for key, (live, saved) in left_out.items() if saved})
    differing = [key for key in found if found[key] != left_out[key][1]]
    return differing, [key for key in left_out if key not in found]


def warn_of_other_base(ranks: AllRanks, path: object, differing: list[str]) -> None:
    if differing:
        ranks.warn(f"{_other_base(path, differing)}; load the same base first", always=True)


def _other_base(path: object, keys: list[str]) -> str:
    return (
        f"{path} was saved with `trainable_only` and leaves out {some(keys)}, "
        "whose values or dtypes here are not those at the save"
    )


def _bit_sum(view: torch.Tensor) -> int:
    flat = view.resolve_conj().resolve_neg().contiguous().view(-1)
    bits = flat.as_strided(flat.shape, (1,)).view(_INTEGERS.get(flat.element_size(), torch.int64))
    return sum(torch.stack([slab.sum(dtype=torch.int64) for slab in bits.split(_SLAB)]).tolist())
