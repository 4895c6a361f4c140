"""Global tensors: one value, laid out over the ranks of a placement by split, broadcast or partial sum."""

from onemesh.global_tensor import core, op_handlers, sbp
from onemesh.global_tensor.api import add_methods, to_consistent, to_global, to_local
from onemesh.global_tensor.core import GlobalTensor
from onemesh.global_tensor.factories import arange, ones, rand, randn, tensor, zeros
from onemesh.global_tensor.network import Transfer, traffic
from onemesh.global_tensor.placements import Placement, placement, rank
from onemesh.global_tensor.planning import GatherWarning

core.LateBound.to_global, core.LateBound.handler = to_global, op_handlers.handler

__all__ = [
    "GatherWarning",
    "GlobalTensor",
    "Placement",
    "Transfer",
    "add_methods",
    "arange",
    "ones",
    "placement",
    "rand",
    "randn",
    "rank",
    "sbp",
    "tensor",
    "to_consistent",
    "to_global",
    "to_local",
    "traffic",
    "zeros",
]
