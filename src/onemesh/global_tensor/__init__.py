"""Global tensors: one value, laid out over the ranks of a placement by split, broadcast or partial sum."""

from onemesh.global_tensor import sbp
from onemesh.global_tensor.core import GlobalTensor

# isort: split
from onemesh.global_tensor.api import add_methods, to_consistent, to_global, to_local
from onemesh.global_tensor.factories import arange, ones, rand, randn, tensor, zeros
from onemesh.global_tensor.network import Transfer, traffic
from onemesh.global_tensor.placements import Placement, placement, rank
from onemesh.global_tensor.planning import GatherWarning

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
