"""Objects travel along a tree. With three children to a parent, five ranks give it two levels."""

import pytest
import torch

import onemesh as om
from onemesh.job.comm import tree


@pytest.mark.parametrize("size", [1, 2, 8, 9, 64, 65, 1000, 1024])
def test_the_tree_holds_each_rank_once_in_order_and_none_has_many_children(size):
    def below(rank, parent):
        above, children = tree.neighbours(rank, size)
        assert (above, len(children) <= 22) == (parent, True)
        return [rank, *(each for child in children for each in below(child, rank))]

    assert below(0, None) == list(range(size))


def test_objects_of_any_size_and_reductions_pass_through_inner_ranks(monkeypatch):
    monkeypatch.setattr(tree, "_FAN", 3)

    def main():
        run = om.Run(device="cpu")
        job, rank = run._step.mesh.job, run.rank
        for length in range(tree._SLOT - 60, tree._SLOT + 10, 3):
            assert job.exchange(b"x" * (length * rank), "test") == [b"x" * (length * r) for r in range(5)]
        assert job.distinct(rank % 2, "test") == [0, 1]
        assert job.collect("x" * 1000 * rank, "test", 3) == ["x" * 1000 * r for r in range(5) if rank == 3]
        first, second, *_ = run.gather([{"same": 1}])
        assert (first == second, first is second) == (True, False)
        assert run.mean(rank, weight=rank) == pytest.approx(30 / 10)
        assert run.mean(rank or float("nan"), weight=rank > 2) == 3.5
        assert run.mean(rank, weight=0) == pytest.approx(2)
        for x in run.loader([1.0, 2.0], 2):  # ranks 3 and 4, a branch of their own, hold no rows
            assert (x.sum().item(), x.mean().item(), x.tolist()) == (3, 1.5, [1, 2])
        sizes, send = [], tree.Channel.send
        tree.Channel.send = lambda post, each: sizes.extend(len(data) for _, data in each) or send(post, each)
        run.mean({"loss": rank / 3})
        tree.Channel.send = send  # a leaf, an inner rank and the root all send as much
        assert max(job.exchange(max(sizes), "test")) == min(job.exchange(max(sizes), "test"))
        with pytest.raises(om.ShapeMismatchError, match=r"\[\] on ranks 0-3; \[1\] on rank 4"):
            run.sum(torch.ones(1) if rank == 4 else 1)

    om.launch(main, 5)
