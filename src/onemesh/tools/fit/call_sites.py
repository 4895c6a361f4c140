"""Tell from the stack which line makes a tensor, and which part of the memory it belongs to."""

import itertools
import os
from types import CodeType
from typing import NamedTuple

from onemesh._util import callsite
from onemesh._util.callsite import Line, place

WEIGHTS, GRADIENTS, OPTIMIZER, ACTIVATIONS, OTHER = PARTS = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "other",
)
# The end of a file's path, the start of a function's name, and the part that its tensors belong to.
_MAKERS = (
    ("_fully_shard/_fsdp_collectives.py", "foreach_reduce", GRADIENTS),
    ("_fully_shard/_fsdp_collectives.py", "foreach_all_gather", WEIGHTS),
    ("_fully_shard/_fsdp_param.py", "to_accumulated_grad", GRADIENTS),
    ("_fully_shard/_fsdp_param.py", "", WEIGHTS),
    ("torch/nn/modules/module.py", "_apply", WEIGHTS),
    ("torch/nn/modules/module.py", "_call_impl", ACTIVATIONS),
    ("torch/autograd/graph.py", "_engine_run_backward", ACTIVATIONS),
    ("torch/nn/utils/clip_grad.py", "", GRADIENTS),
    ("torch/optim/optimizer.py", "wrapper", OPTIMIZER),
    ("onemesh/step/gradients/buckets.py", "", GRADIENTS),
    ("onemesh/step/models/materialize.py", "", WEIGHTS),
    ("onemesh/tools/fit/fake_group.py", "_with_buckets", GRADIENTS),
)
_TOOLS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OURS = os.path.dirname(os.path.dirname(_TOOLS)) + os.sep


class CallSite(NamedTuple):
    """Where an operator is called, such as `train.py:50 > modeling_llama.py:314`.

    Attributes:
        own: The innermost line of the user's code.
        inner: That of the user's code or of any package but torch.
        part: What the tensors are that are made there, if the stack tells.
    """

    own: Line | None
    inner: Line | None
    part: str | None

    def __str__(self) -> str:
        if self.inner is None:
            return "no line of the script"
        if self.inner == self.own:
            return place(*self.inner)
        inner = f"{os.path.basename(self.inner[0])}:{self.inner[1]}"
        return f"{place(*self.own)} > {inner}" if self.own else inner


def _role(code: CodeType) -> tuple[int, str | None, bool]:
    """Whose a function is, the part that its tensors belong to, and whether it runs a backward or a step."""
    filename, name = code.co_filename, code.co_name
    parts = (part for end, start, part in _MAKERS if filename.endswith(end) and name.startswith(start))
    return callsite.owner(filename), next(parts, None), name in ("_engine_run_backward", "wrapper")


# By `id`, since a code object's hash is slow. The entry keeps it alive. Most frames have no role at all.
_roles: dict[int, tuple[CodeType, tuple[int, str | None, bool] | None]] = {}


def here() -> CallSite:
    """The call site of the running operator."""
    own = inner = part = None
    driven = False  # a package's line that only starts a backward or a step says nothing
    for frame in callsite.frames():
        code = frame.f_code
        if (known := _roles.get(id(code))) is None:
            known = _roles[id(code)] = code, found if any(found := _role(code)) else None
        if known[1] is not None:
            owner, role, drives = known[1]
            part = part or role
            if owner and own is None:
                own = (code.co_filename, frame.f_lineno) if owner == callsite.Owner.USER else None
                if inner is None and (own or not driven):
                    inner = code.co_filename, frame.f_lineno
            driven = driven or drives
            if own is not None and part is not None:
                break
    return CallSite(own, inner, part)


def is_recomputing() -> bool:
    """In a backward pass: whether a checkpoint is running its forward again."""
    inner = itertools.takewhile(
        lambda frame: frame.f_code.co_name != "_engine_run_backward", callsite.frames()
    )
    return any(frame.f_code.co_filename.endswith("torch/utils/checkpoint.py") for frame in inner)


def called_by_onemesh() -> bool:
    """Whether onemesh itself, and not the script, has called torch."""
    files = (frame.f_code.co_filename for frame in callsite.library_frames())
    return any(file.startswith(_OURS) and not file.startswith((_TOOLS, f"{_OURS}_torch")) for file in files)


def is_under(paths: tuple[str, ...]) -> bool:
    """Whether a file with one of these in its path is running, beneath the user's innermost line."""
    files = (frame.f_code.co_filename for frame in callsite.frames())
    inner = itertools.takewhile(lambda file: callsite.owner(file) is not callsite.Owner.USER, files)
    return any(path in file for file in inner for path in paths)
