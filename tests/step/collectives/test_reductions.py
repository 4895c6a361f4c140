"""`mean`, `sum` and `gather` count each row once, whether a rank sees all rows or its own."""

import collections
import dataclasses
import time

import numpy as np
import pytest
import torch
from ranks import Cases, error_of
from torch import nn

import onemesh as om

cases, own_rows = Cases(), Cases(exact=False)
own_rows.all = cases.all
ROWS = [(torch.tensor([row, -row]), f"utterance {row}") for row in range(21)]
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Output:
    mel: torch.Tensor
    names: list


@cases
def an_epoch_of_21_rows_comes_back_in_order_with_its_strings(run):
    gathered = [run.gather(batch) for batch in run.loader(ROWS, 10)]
    assert torch.cat([x for x, _ in gathered]).tolist() == [x.tolist() for x, _ in ROWS]
    assert [name for _, names in gathered for name in names] == [name for _, name in ROWS]


@cases
def sums_and_means_leave_fillers_out(run):
    count, total, means = 0, 0, []
    for x, _ in run.loader(ROWS, 10):
        count += run.sum(len(x))
        total += run.sum({"x": x.sum(0), "odd": (x[:, 0] % 2 == 1).sum()})["x"]
        means.append((run.mean(x[:, 0].double().mean()).item(), run.mean(x[:, 0].double().mean().item())))
    assert (count, total.tolist(), total.dtype) == (21, [210, -210], torch.int64)
    assert np.allclose(means, [[4.5, 4.5], [14.5, 14.5], [20, 20]], rtol=1e-14)


@cases
def ragged_outputs_are_padded(run):
    frames = [170, 303, 12, 200][: run.world_size]
    mel = run.gather(torch.full((4, frames[run.rank], 80), run.rank + 1.0), pad_value=-1)
    assert mel.shape == (4 * run.world_size, max(frames), 80)
    for rank, length in enumerate(frames):
        assert (mel[4 * rank : 4 * rank + 4, :length] == rank + 1).all()
        assert (mel[4 * rank : 4 * rank + 4, length:] == -1).all()


@cases
def nests_keep_their_types(run):
    rank, everyone = run.rank, list(range(run.world_size))
    nest = {
        "output": Output(torch.full((rank, 2), rank, dtype=torch.bfloat16), [str(rank)]),
        "pair": Pair(rank / 2, torch.tensor(rank % 2 == 0)),
        "array": np.full((1, rank + 1), rank),
        "none": None,
    }
    found = run.gather(dict(reversed(nest.items())) if rank else nest)
    assert found["output"].names == [str(r) for r in everyone]
    assert found["output"].mel[:, 0].tolist() == [r for r in everyone for _ in range(r)]
    assert found["pair"].first.tolist() == [r / 2 for r in everyone]
    assert found["pair"].second.tolist() == [r % 2 == 0 for r in everyone]
    assert found["array"].tolist() == [[r] * (r + 1) + [0] * (everyone[-1] - r) for r in everyone]
    assert found["none"] is None


@cases
def with_no_batch_each_rank_weighs_one_unless_told(run):
    n = run.world_size
    assert run.mean(run.rank) == pytest.approx((n - 1) / 2)
    assert run.mean(torch.tensor(float("nan") if run.rank else 3.0), weight=int(run.is_main)).item() == 3
    assert run.sum(torch.tensor([True, False])).tolist() == [n, 0]


@cases
def a_result_requires_grad_on_all_ranks_if_one_input_does(run):
    x = torch.ones(1, 2, requires_grad=run.is_main)
    loss = run.sum(x).sum() + 2 * run.gather(x).sum()
    assert loss.requires_grad
    run.backward(loss)
    assert x.grad is None if run.rank else x.grad.flatten().tolist() == pytest.approx([3, 3])


@cases
def autograd_grad_through_a_reduction_is_refused(run):
    x = torch.ones(2, requires_grad=True)
    if run.world_size > 1:
        assert "call `run.backward(loss)`" in error_of(lambda: torch.autograd.grad(run.mean(x).sum(), x))


@cases
def values_that_do_not_fit_are_named(run):
    assert "x['text'] is a str" in error_of(lambda: run.sum({"text": "a"}))
    spread = om.ones(4, placement=om.placement("cpu"), sbp=om.sbp.split(0))
    assert "is a global tensor" in error_of(lambda: run.sum(spread))
    if run.world_size > 1:
        assert "is [1] on rank 0; [2] on rank 1" in error_of(lambda: run.sum(torch.ones(run.rank + 1)))
        assert "same structure" in error_of(lambda: run.gather({f"key{run.rank}": 1}))
        assert "squeeze" in error_of(lambda: run.gather(torch.ones(run.rank + 1, 3).squeeze()))


@cases
def a_rank_that_skipped_a_batch_is_named(run):
    for skipper in range(run.world_size > 1 and 2):
        batches = iter(run.loader(torch.arange(20), 4))
        for _ in range(1 + (run.rank == skipper)):
            next(batches)
        for call in (run.sum, run.mean, run.gather):
            assert f"but rank {skipper} skipped one" in error_of(lambda call=call: call(1))
        batches.close()


@cases
def collated_fields_of_strings_are_joined(run):
    for batch in run.loader([(f"q{n}", f"a{n}") for n in range(12)], 12):
        assert run.gather(batch) == [tuple(f"{kind}{n}" for n in range(12)) for kind in "qa"]


@cases
def broadcast_sends_rank_zeros_object(run):
    found = run.broadcast({"rank": run.rank, "big": torch.full((1000,), run.rank), "f": lambda: 7})
    assert (found["rank"], found["big"].sum().item(), found["f"]()) == (0, 0, 7)


@cases
def together_raises_one_ranks_error_on_all(run):
    for error in (KeyError("gone"), UnicodeDecodeError("gone", b"", 0, 1, "")):
        with pytest.raises(type(error), match="gone"), run.together():
            if run.rank == run.world_size - 1:
                raise error
    assert run.sum(1) == run.world_size


@cases
def main_first_orders_the_ranks_and_keeps_their_generators_alike(run):
    with run.main_first():
        entered = time.monotonic()
        if run.is_main:
            time.sleep(0.1)
            torch.rand(3)
        loader = run.loader(ROWS, 21)
        assert "call it after the block" in error_of(lambda: run.model(nn.Linear(1, 1)))
        left = time.monotonic()
    entered, left, draws = run.gather((entered, left, torch.rand(())))
    assert (entered[1:] >= left[0]).all()
    assert len(set(draws.tolist())) == 1
    assert [run.sum(len(x)) for x, _ in loader] == [21]


@cases
def alone_is_a_world_of_one_that_leaves_no_trace(run):
    model, loader = (
        run.model(nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())),
        run.loader(ROWS, 7, shuffle=True),
    )
    if run.is_main:
        with run.alone():
            assert (run.world_size, run.batch) == (1, None)
            assert [len(run.gather(model(x.double()))) for x, _ in loader] == [7, 7, 7]
            torch.rand(5)
    assert model[0].running_mean.tolist() == [0, 0]
    assert loader.state_dict()["epoch"] == 0
    with run.using(None):
        assert len(set(run.gather(torch.rand(())).tolist())) == 1


@pytest.mark.parametrize(("world", "n"), [(cases, 1), (cases, 2), (own_rows, 4)], ids=["1", "2", "own-4"])
@cases.each()
def test_on_ranks(case, world, n):
    assert world.results(case, n) == [None] * n
