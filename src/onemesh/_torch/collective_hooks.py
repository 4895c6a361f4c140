"""The one watcher of torch.distributed's collectives.

`intercept` stands in c10d's operators, through which every collective passes, those that DDP and DTensor make
in C++ too. `wrap_direct_calls` and `listen` see only the calls that a script, or a package other than torch,
makes itself, and so cost FSDP2's and DDP's nothing.
"""

import functools
import os
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from onemesh._torch import operators
from onemesh._torch.patches import Patches
from onemesh._util import callsite, pytree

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
# The methods of a process group that combine all ranks' tensors, each with the place of this rank's.
_METHODS = {
    "all_reduce": (0, ["allreduce", "allreduce_coalesced"]),
    "reduce": (0, ["reduce"]),
    "all_gather": (1, ["allgather", "_allgather_base", "all_gather_single"]),
    "gather": (1, ["gather"]),
    "reduce_scatter": (1, ["reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"]),
}
_FOLDER = os.path.dirname(dist.__file__) + os.sep
_FRONTS = tuple(
    _FOLDER + name for name in ("distributed_c10d.py", "c10d_logger.py", f"nn{os.sep}functional.py")
)
_DEPRECATED = ("warnings", "_py_warnings", "typing_extensions")  # the modules that `@deprecated` comes from
# The functions in which torch makes collectives for its own ends: by name, each with its file and purpose.
_PURPOSES = {
    "_sync_module_buffers": ("parallel/distributed.py", "DDP shares the buffers"),
    "__init__": ("parallel/distributed.py", "DDP starts"),
    "_pre_forward": ("parallel/distributed.py", "DDP's forward"),
    "__exit__": ("algorithms/join.py", "`join`, after this rank's last batch"),
    "forward": ("modules/_functions.py", "SyncBatchNorm"),
    "unshard": ("_fsdp_param_group.py", "FSDP gathers"),
    "post_backward": ("_fsdp_param_group.py", "FSDP reduces"),
    "_engine_run_backward": ("autograd/graph.py", "in backward"),
}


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
    given = operators.arguments(operator, args, {})
    kind = _KIND_OF.get(operator.overloadpacket.__name__, "barrier")
    both = [] if kind == "barrier" else pytree.tensors(given.get("tensors"))
    inputs, outputs = (
        pytree.tensors([value for name, value in given.items() if name.startswith(side)])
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


def intercept(patches: Patches, replacement: Callable[[Callable[..., Any], Call, Any], Any]) -> None:
    """Make each of c10d's operators call `replacement(original, call, args)` before its back end. DDP and
    DTensor make collectives in C++, so only a kernel sees them all.
    """

    def kernel(operator: Any, keys: Any, *args: Any) -> Any:
        # `redispatch` lets go of the GIL. gloo's threads take it while they hold the lock of their queue.
        original = functools.partial(operator.redispatch, keys.remove(key))
        with torch._C.DisableTorchFunction():
            return replacement(original, describe(operator, args), args)

    key = torch._C.DispatchKey.BackendSelect
    operators = [getattr(torch.ops.c10d, name).default for name in _KIND_OF]
    kernels = {operator: functools.partial(kernel, operator) for operator in operators}
    patches.library_kernels("c10d", key.name, kernels, with_keyset=True)


def wrap_direct_calls(
    patches: Patches,
    wanted: Callable[[], bool],
    replacement: Callable[[Callable[[], Any], Call, FrameType], Any],
) -> None:
    """While it is `wanted`, make each reduction or gather that a script calls itself go through
    `replacement(run, call, caller)`. `run()` starts it and returns its `Work`.
    """

    def method(kind: str, place: int, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        """torch has no hook that shows a collective's tensors. A group's methods get every call from Python,
        also where a function such as `dist.all_reduce` was imported by name.
        """
        if not (wanted() and len(args) > place and (caller := _direct_caller())):
            return original(group, *args, **kwargs)
        inputs = args[place] if isinstance(args[place], list) else [args[place]]
        op, asynchronous = getattr(args[-1], "reduceOp", None), getattr(args[-1], "asyncOp", True)
        reduction = None if op is None else _REDUCTIONS[op.op.value]
        call = Call(kind, group, inputs, pytree.tensors(args[0]), reduction, None, 0, False, asynchronous)
        return replacement(functools.partial(original, group, *args, **kwargs), call, caller)

    for kind, (place, names) in _METHODS.items():
        for name in names:
            if hasattr(dist.ProcessGroup, name):  # the names differ between versions of torch
                patches.wrap(dist.ProcessGroup, name, functools.partial(method, kind, place))


def listen(
    patches: Patches,
    wanted: Callable[[], bool],
    listener: Callable[[str, int, list[torch.Tensor], FrameType], None],
) -> None:
    """While it is `wanted`, tell of each direct sum or gather: its kind, ranks, tensors and caller."""

    def tell(run: Callable[[], Any], call: Call, caller: FrameType) -> Any:
        if call.reduction in (None, "SUM"):
            listener(call.kind, call.group.size(), call.inputs, caller)
        return run()

    wrap_direct_calls(patches, wanted, tell)


def _direct_caller() -> FrameType | None:
    """The frame outside torch and onemesh that has called a collective itself, if one has."""
    called = ""
    for frame in callsite.frames():
        if frame.f_globals.get("__name__") in _DEPRECATED:
            continue
        if not callsite.is_library(frame.f_code.co_filename):
            return frame if called in _FRONTS else None
        called = frame.f_code.co_filename
    return None


def gathered_objects() -> list[Any]:
    """`[obj]` inside `all_gather_object` or `gather_object`, and else `[]`. Their collectives carry the size
    of a pickle and then its bytes, and neither shows the value.
    """
    names = ("all_gather_object", "gather_object")
    return [frame.f_locals["obj"] for frame in callsite.library_frames() if frame.f_code.co_name in names]


def purpose_of(frames: Iterable[FrameType]) -> str:
    """Why torch makes a collective, if its frames tell. FSDP2 keeps a module's name only in private."""
    for frame in frames:
        file, words = _PURPOSES.get(frame.f_code.co_name, ("", ""))
        if words and frame.f_code.co_filename.endswith(file):
            return f"{words} {frame.f_locals['self']._module_fqn or 'the root'}" if "FSDP" in words else words
    return ""


def is_registered(group: Any) -> bool:
    """Whether torch.distributed knows a group's ranks: not while it is made, nor once it is destroyed."""
    return group in dist.distributed_c10d._world.pg_group_ranks
