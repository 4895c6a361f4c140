import torch
from global_helpers import B, P, S, me

import onemesh as om

EXPECTED = """\
[5, 3] float32, split(0) on placement("cpu", [0, 1, 2, 3])
      ┌────────┐
[0:2] │ rank 0 │
      ├────────┤
[2:4] │ rank 1 │
      ├────────┤
[4:5] │ rank 2 │
      └────────┘
nothing on rank 3
[5, 3] float32, (split(1), broadcast) on placement("cpu", [[0, 1], [2, 3]])
  [:, 0:2]    [:, 2:3]
┌───────────┬───────────┐
│ ranks 0-1 │ ranks 2-3 │
└───────────┴───────────┘
[5, 3] float32, (broadcast, partial_sum) on placement("cpu", [[0, 1], [2, 3]])
┌─────────────────────────┐
│ ranks 0, 2 + ranks 1, 3 │
└─────────────────────────┘
GlobalTensor([2] int64, split(0) on placement("cpu", [0, 1]), rank 0 holds tensor([0]))
GlobalTensor([2] int64, broadcast on placement("cpu", [0, 1]), tensor([0, 1]))
GlobalTensor([2] int64, broadcast on placement("cpu", [3]))
15.00"""


def _described():
    line, grid = om.placement("cpu", {0: range(4)}), om.placement("cpu", ranks=[[0, 1], [2, 3]])
    layouts = [(line, S(0)), (grid, (S(1), B)), (grid, (B, P))]
    drawn = [om.ones(5, 3, placement=where, sbp=sbp) for where, sbp in layouts]
    layouts = [([0, 1], S(0)), ([0, 1], B), ([3], B)]
    shown = [om.arange(2, placement=om.placement("cpu", ranks), sbp=sbp) for ranks, sbp in layouts]
    total = drawn[0].sum()
    if me() == 0:  # by itself
        return "\n".join([*(x.picture() for x in drawn), *map(repr, shown), f"{total:.2f}"])


def test_one_rank_can_print_pictures_tensors_and_scalars():
    assert om.launch(_described, 4)[0] == EXPECTED


def _with_methods():
    assert not hasattr(torch.Tensor, "to_global") and not hasattr(torch.nn.Module, "to_consistent")
    om.add_methods()
    placement, local = om.placement("cpu", [0]), torch.ones(2)
    x = local.to_consistent(placement=placement, sbp=om.sbp.broadcast())
    assert (x.is_global, x.is_local, local.is_global, local.is_local) == (True, False, False, True)
    assert (x.placement, x.sbp, x.placement.ranks, x.placement.type) == (placement, (B,), [0], "cpu")
    assert local.to_local() is local and type(x.to_local()) is torch.Tensor
    assert torch.nn.Linear(2, 1).to_global(placement, B)(x).is_global


def test_methods_exist_only_once_they_are_added():
    om.launch(_with_methods, 1)
