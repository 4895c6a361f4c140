"""Tell from a stack frame which part of torch is running."""

import enum
import functools
import os
from types import CodeType

import torch


class Role(enum.Enum):
    MODULE = enum.auto()  # a module's call; the local `self` is the module
    OPTIMIZER = enum.auto()  # an optimizer's step
    INITIALISER = enum.auto()  # a function of `nn.init`
    BACKWARD = enum.auto()  # where Python hands over to autograd's engine
    INDUCTOR = enum.auto()  # what runs a graph that `torch.compile` generated


_TORCH = os.path.dirname(torch.__file__) + os.sep


@functools.lru_cache(maxsize=8192)
def role(code: CodeType) -> Role | None:
    if not code.co_filename.startswith(_TORCH):
        return None
    path, name = code.co_filename.removeprefix(_TORCH).replace(os.sep, "/"), code.co_name
    if code is torch.nn.Module._call_impl.__code__:
        return Role.MODULE
    if path == "optim/optimizer.py" and name == "wrapper":
        return Role.OPTIMIZER
    if path == "nn/init.py":
        return Role.INITIALISER
    if name == "_engine_run_backward":
        return Role.BACKWARD
    return Role.INDUCTOR if path.startswith("_inductor/") else None
