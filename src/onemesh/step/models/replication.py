"""Make the ranks' replicas of a model equal, and check that they stay so."""

import torch
from torch import nn

from onemesh._util.seeds import key, now_and_then
from onemesh._util.shards import is_shard
from onemesh._util.wording import by_rank, name_models
from onemesh.errors import RankError
from onemesh.job.comm.group import Job
from onemesh.step.current.step import Step
from onemesh.step.gradients.parameters import Parameters, in_buckets
from onemesh.tensor.sharded import Sharded

_WORDS = {1: torch.uint8, 2: torch.int16}


def keep_equal(step: Step, parameters: Parameters) -> None:
    """After a backward: under `exact=False`, broadcast running statistics as DDP does; at times, compare."""
    if not step.exact:
        norms = [
            own for module, own in parameters.buffer_tables() if "running_var" in own and module.training
        ]
        broadcast(step.mesh.job, [x for own in norms for x in own.values() if x is not None], "backward")
    if now_and_then(step.passes.done):
        _compare(step, parameters.live())


def broadcast(job: Job, tensors: list[torch.Tensor], kind: str) -> None:
    """Give every rank the values of rank 0."""
    if job.size > 1:
        replicas = [x.data for x in tensors if _is_replica(x)]
        in_buckets(replicas, lambda flat: job.broadcast(flat.view(torch.uint8), kind), job.rank > 0)


def _is_replica(tensor: torch.Tensor) -> bool:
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
    named = {name: tensor for name, tensor in named.items() if _is_replica(tensor)}
    sums = (
        torch.stack([_checksum(t).to(step.device.device) for t in named.values()]).tolist() if named else []
    )
    if len(set(step.mesh.job.exchange(key(*sums), "backward"))) > 1:
        _name_difference(step, step.mesh.job.exchange(dict(zip(named, sums, strict=True)), "backward"))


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
