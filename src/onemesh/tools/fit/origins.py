"""Tell from the stack which line makes a tensor, and what for."""

import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from onemesh._util.callsite import Line, place
from onemesh.tools.attribution import ownership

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
    ("onemesh/tools/fit/world.py", "_with_buckets", GRADIENTS),
)
_TOOLS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OURS = os.path.dirname(os.path.dirname(_TOOLS)) + os.sep


class Origin(NamedTuple):
    """The innermost line of the user's code, that of any package but torch, and the part that is at work."""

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
    return ownership(filename), next(parts, None), name in ("_engine_run_backward", "wrapper")


# By `id`, since a code object's hash is slow. The entry keeps it alive. Most frames have no role at all.
_roles: dict[int, tuple[CodeType, tuple[int, str | None, bool] | None]] = {}


def here() -> Origin:
    """The origin of what is being made now."""
    frame: FrameType | None = sys._getframe(1)
    own = inner = part = None
    driven = False  # a package's line that only starts a backward or a step says nothing
    while frame is not None and (own is None or part is None):
        code = frame.f_code
        if (known := _roles.get(id(code))) is None:
            known = _roles[id(code)] = code, found if any(found := _role(code)) else None
        if known[1] is not None:
            owner, role, drives = known[1]
            part = part or role
            if owner and own is None:
                own = (code.co_filename, frame.f_lineno) if owner == 2 else None
                if inner is None and (own or not driven):
                    inner = code.co_filename, frame.f_lineno
            driven = driven or drives
        frame = frame.f_back
    return Origin(own, inner, part)


def is_recomputing() -> bool:
    """In a backward pass: whether a checkpoint is running its forward again."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_filename.endswith("torch/utils/checkpoint.py"):
            return True
        frame = frame.f_back
    return False


def is_ours() -> bool:
    """Whether onemesh itself, and not the script, has called torch."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not ownership(filename := frame.f_code.co_filename):
        if filename.startswith(_OURS) and not filename.startswith((_TOOLS, f"{_OURS}_torch")):
            return True
        frame = frame.f_back
    return False


def is_under(paths: tuple[str, ...]) -> bool:
    """Whether a file with one of these in its path is running, beneath the user's innermost line."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and ownership(filename := frame.f_code.co_filename) < 2:
        if any(path in filename for path in paths):
            return True
        frame = frame.f_back
    return False
