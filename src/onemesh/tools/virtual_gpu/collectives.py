"""c10d's operators, through which every collective passes: those that DDP and DTensor make in C++ too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from onemesh._torch.patches import Patches
from onemesh.tools.virtual_gpu import overrides
from onemesh.tools.virtual_gpu.labels import tensors_in, unseen

_KINDS = {
    "broadcast": "broadcast_",
    "all_reduce": "allreduce_ allreduce_coalesced_",
    "all_gather": "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_",
    "reduce_scatter": "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
    "reduce": "reduce_",
    "gather": "gather_",
    "scatter": "scatter_",
    "all_to_all": "alltoall_ alltoall_base_",
    "barrier": "barrier",
    "send": "send",
    "recv": "recv_ recv_any_source_",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_REDUCTIONS = {value.value: name for name, value in dist.ReduceOp.RedOpType.__members__.items()}


class Call(NamedTuple):
    """One rank's part in a collective.

    Attributes:
        reduction: `SUM` or the like, if it reduces.
        peer: The root, or the other end, as a rank of the group.
        uneven: The ranks may bring tensors of different sizes.
        asynchronous: The caller's stream does not wait for it.
    """

    kind: str
    group: Any
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    reduction: str | None
    peer: int | None
    tag: int
    uneven: bool
    asynchronous: bool = True


def describe(operator: Any, args: Any) -> Call:
    """What a call of one of c10d's operators asks for."""
    given = dict(zip((arg.name for arg in operator._schema.arguments), args, strict=False))
    kind = _KIND_OF.get(operator.overloadpacket.__name__, "barrier")
    both = [] if kind == "barrier" else tensors_in([given.get("tensors")])
    inputs, outputs = (
        tensors_in(value for name, value in given.items() if name.startswith(side))
        for side in ("input", "output")
    )
    return Call(
        kind,
        dist.ProcessGroup.unbox(given["process_group"]),
        inputs + both * (kind != "recv"),
        outputs + both * (kind != "send"),
        _REDUCTIONS[given["reduce_op"].op()] if "reduce_op" in given else None,
        next((given[name] for name in ("root_rank", "src", "dst") if name in given), None),
        given.get("tag", 0),
        kind == "all_to_all" and bool(given.get("output_split_sizes", True)),
        given.get("async_op", True),
    )


def install(patches: Patches, admit: Callable[[Call, Any], Any]) -> None:
    """Pass each call's arguments through `admit(call, args)`, before its back end gets them."""

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        # `redispatch` lets go of the GIL. gloo's threads take it while they hold the lock of their queue.
        with unseen():
            return operator.redispatch(keys.remove(key), *admit(describe(operator, args), args))

    key = torch._C.DispatchKey.BackendSelect
    operators = [getattr(torch.ops.c10d, name).default for name in _KIND_OF]
    kernels = {operator: functools.partial(kernel, operator) for operator in operators}
    overrides.register(patches, "c10d", key.name, kernels, with_keyset=True)
