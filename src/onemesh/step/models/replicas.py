"""Make the ranks' copies of a model equal, and check that they stay so."""

from collections.abc import Callable

import torch
from torch import nn

from onemesh._util import bucket_plan
from onemesh._util.seeds import key, now_and_then
from onemesh._util.shards import is_shard
from onemesh._util.strides import is_expanded
from onemesh._util.wording import by_rank, name_models
from onemesh.errors import RankError
from onemesh.job.comm.group import Job
from onemesh.step.current.step import Step
from onemesh.tensor.sharded import Sharded

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def keep_equal(step: Step, models: Callable[[], list[nn.Module]]) -> None:
    """After a backward: share the running statistics that each rank made alone, and now and then compare."""
    if step.mesh.job.size == 1:
        return
    if not step.exact:
        norms = [m for model in models() for m in model.modules() if hasattr(m, "running_var")]
        buffers = [buffer for norm in norms if norm.training for buffer in norm.buffers(recurse=False)]
        copy_from_main(step.mesh.job, buffers, "backward")
    if now_and_then(step.passes.done):
        _compare(step, models())


@torch.no_grad()
def copy_from_main(job: Job, tensors: list[torch.Tensor], kind: str) -> None:
    """Give every rank the values of rank 0."""
    if job.size == 1:
        return
    tensors = list(filter(_is_copy, tensors))
    for bucket in bucket_plan.plan([(place, t.numel(), t.dtype) for place, t in enumerate(tensors)]):
        members = [tensors[place].data for place in bucket.members]
        flat = torch.cat([member.reshape(-1) for member in members])
        job.broadcast(flat.view(torch.uint8), kind)
        if job.rank:
            for member, values in zip(members, flat.split(bucket.sizes), strict=True):
                if not is_expanded(member):
                    member.copy_(values.view(member.shape))


def _is_copy(tensor: torch.Tensor) -> bool:
    """Whether each rank has memory of its own for all of it."""
    whole = not is_shard(tensor) and type(tensor) is not Sharded
    return whole and tensor.layout == torch.strided and tensor.numel() > 0


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    words = tensor.detach().flatten().contiguous().view(_WORDS.get(tensor.element_size(), torch.int32))
    return words.sum(dtype=words.dtype).long()  # it wraps; a wider sum would copy the tensor


def _compare(step: Step, models: list[nn.Module]) -> None:
    """Raise if a weight differs among the ranks, and warn if a buffer does."""
    named: dict[tuple[str, str], torch.Tensor] = {}
    for model, owner in zip(models, name_models(models), strict=True):
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        named |= {
            ("weight", f"{name} of {owner}"): p for name, p in model.named_parameters() if p.requires_grad
        }
        named |= {("buffer", f"{name} of {owner}"): b for name, b in model.named_buffers() if id(b) in stored}
    named = {name: tensor for name, tensor in named.items() if _is_copy(tensor)}
    sums = (
        torch.stack([_checksum(t).to(step.device.device) for t in named.values()]).tolist() if named else []
    )
    mine = dict(zip(named, sums, strict=True))
    if len(set(step.mesh.job.exchange(key(*sums), "backward"))) > 1:
        _name_difference(step, step.mesh.job.exchange(mine, "backward"))


def _name_difference(step: Step, everyone: list[dict[tuple[str, str], int]]) -> None:
    for kind, name in sorted(everyone[0], key=lambda entry: entry[0] != "weight"):
        values = [sums.get((kind, name)) for sums in everyone]
        if len(set(values)) == 1 or None in values:
            continue
        versions = by_rank([f"version {list(dict.fromkeys(values)).index(value) + 1}" for value in values])
        if kind == "weight":
            raise RankError(
                f"all ranks must hold the same weights, but {name} has drifted apart: {versions}",
                hint="something that differs by rank changed it: a step on some ranks only, a clock, or "
                "a generator that the ranks seed differently. `onemesh check` finds the step",
            )
        step.notices.warn(
            f"buffer {name}",
            f"the buffer {name} differs among the ranks ({versions}), so something that is each rank's own "
            "updates it. Update it from `run.mean`, `run.sum` or `run.gather` of those values.",
        )
        return
