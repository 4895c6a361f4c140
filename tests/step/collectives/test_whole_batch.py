"""What every rank has whole counts once: in the Run's collectives, in torch.distributed, and on one rank."""

import math
import time

import jobs
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Cases, distance, error_of, on_ranks, plain
from torch.utils.data import TensorDataset

import onemesh as om

cases, figures = Cases(), Cases()
NUMBERS = torch.arange(11)


@cases
def with_a_current_batch_they_give_what_one_rank_gives(run):
    for at, x in enumerate(run.loader(NUMBERS, 10)):
        rows = NUMBERS[10 * at :][:10]
        assert (run.batch.rows, run.batch.global_rows, run.batch.start) == (len(rows), len(rows), 0)
        totals = run.sum({"len": len(x), "sum": x.sum(), "odd": (x % 2 == 1).any(), "array": x.numpy()})
        assert [totals["len"], totals["sum"], totals["odd"]] == [len(rows), rows.sum(), 1 - at]
        assert totals["array"].tolist() == run.sum(x).tolist() == rows.tolist()
        assert run.mean(x.double().mean(), weight=len(x)) == run.mean(rows.double().mean().item())
        whole, number, names = run.gather((x, len(x), [str(n) for n in x.tolist()]))
        assert type(whole) is torch.Tensor and torch.equal(whole, rows)
        assert (number.tolist(), names) == ([len(rows)], [str(n) for n in rows.tolist()])


@cases
def a_value_that_differs_by_rank_is_refused_until_no_batch_is_current(run):
    rank, n = run.rank, run.world_size
    run.split(NUMBERS)
    own = [rank, 1e9 + rank / 8, torch.eye(4)[rank], np.full(2, rank), [0] * rank, {"name": f"rank {rank}"}]
    for call, value in ((call, value) for call in (run.sum, run.mean, run.gather) for value in own * (n > 1)):
        assert "with run.using(None):" in error_of(lambda call=call, value=value: call(value))
    with run.using(None):
        assert (run.sum(1), run.mean(rank), run.gather(rank).tolist()) == (n, (n - 1) / 2, list(range(n)))


@cases
def after_a_loop_a_total_is_not_added_again(run):
    correct, kept, names, n = 0, [], [], run.world_size
    for x in run.loader(NUMBERS, 4):
        correct, kept, names = correct + (x > 2).sum(), kept + x.tolist(), [*names, *map(str, x.tolist())]
    assert (correct, kept) == (8, NUMBERS.tolist())  # the first cure is to drop the call
    stops = [(run.sum, correct), (run.sum, {"n": 11, "own": run.rank}), (run.sum, np.array(kept))]
    stops += [(run.gather, one) for one in (kept, names, torch.tensor(kept), [{"id": n} for n in kept], 0.5)]
    for call, value in stops * (n > 1):
        said = error_of(lambda call=call, value=value: call(value))
        assert f"{n} times" in said and "drop the call" in said and "run.using(None)" in said
    assert (run.sum(0), run.sum(torch.zeros(2)).tolist(), run.mean(correct)) == (0, [0, 0], 8)
    assert (run.sum(run.rank + 1), run.gather([7, run.rank])[::2]) == (n * (n + 1) // 2, [7] * n)
    assert len(run.gather([*range(20_000), run.rank])) == 20_001 * n
    with run.using(None):
        assert run.sum(correct) == 8 * n


@cases
def after_its_loop_a_sharded_tensor_counts_once(run):
    kept = list(run.loader(NUMBERS, 4))
    x, n = torch.cat(kept), run.world_size
    assert run.sum(x).tolist() == run.gather(x).tolist() == run.mean(x).tolist() == NUMBERS.tolist()
    found = run.gather({"x": x, "list": kept, "items": om.PerRow(x[:, None]), "own": [run.rank]})
    assert found["x"].tolist() == torch.cat(found["list"]).tolist() == torch.cat(found["items"]).tolist()
    assert (len(found["x"]), found["own"]) == (11, list(range(n)))
    total = run.sum({"x": x, "own": run.rank})
    assert (total["x"].tolist(), total["own"]) == (NUMBERS.tolist(), n * (n - 1) // 2)


def own_collectives(value):
    n = dist.get_world_size()
    return [
        lambda: dist.all_reduce(value.clone()),
        lambda: dist.all_reduce(value.clone(), async_op=True).wait(),
        lambda: dist.reduce(value.clone(), 0),
        lambda: dist.all_gather([torch.empty(value.shape, dtype=value.dtype) for _ in range(n)], value),
        lambda: dist.all_gather_object([None] * n, value),
        lambda: dist.gather_object({"value": value}, [None] * n if dist.get_rank() == 0 else None),
    ]


@cases
def torch_distributed_stops_at_what_is_whole(run):
    if run.world_size == 1:
        return
    for call in own_collectives(torch.ones(2)):  # no batch has been cut
        call()
    for x in run.loader(NUMBERS, 11):
        for call in own_collectives(x) + own_collectives(x.sum()):
            assert "om.Run(exact=False)" in error_of(call)
    for call in own_collectives(total := x.sum()):
        assert "run.using(None)" in error_of(call)
        with run.using(None):
            call()
    for call in own_collectives(torch.tensor([run.rank])):
        call()
    dist.all_reduce(torch.zeros(2))
    dist.all_reduce(total, dist.ReduceOp.MAX)
    dist.broadcast(total, 0)
    dist.all_gather_object(names := [None] * run.world_size, f"rank {run.rank}")
    assert (total, len(set(names))) == (55, run.world_size)


@cases
def one_rank_reads_what_has_no_rows(run):
    model = run.model(torch.nn.Linear(1, 1))
    for x in run.loader(NUMBERS.double()[:, None], 11):
        loss, whole = model(x).square().mean(), run.gather(x)
        if run.rank == run.world_size - 1:
            assert loss.item() == float(f"{loss:.17g}") > 0 and (len(x), x.shape) == (11, (11, 1))
            assert whole.sum() == 55 and (run.world_size == 1 or "10." not in f"{x!r} {x}")
            with run.alone():
                assert model(whole).square().mean().item() == pytest.approx(loss.item())
                for read in (x.sum, x.tolist, lambda: run.gather(x), loss.backward) * (run.world_size > 1):  # noqa: B023
                    said = error_of(read)
                    assert "run.gather(x)" in said and "test_whole_batch.py:" in said
        loss.backward()
        assert model.bias.grad.item() == pytest.approx(2 * model(whole).mean().item())


@cases
def two_ranks_that_read_at_different_lines_get_no_number(run):
    x = run.split(NUMBERS)
    if run.world_size > 1 and run.is_main:
        assert "run.gather(x)" in error_of(lambda: x.sum())
    elif run.world_size > 1:
        assert "run.gather(x)" in error_of(lambda: (x * 2).sum())


@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_on_ranks(case, n):
    assert cases.results(case, n) == [None] * n


def test_exact_false_is_the_cure_for_a_scripts_own_sums():
    def case(run):
        total = sum(x.sum() for x in run.loader(NUMBERS, 6))
        dist.all_reduce(total)
        return total.item()

    assert on_ranks(2, case, exact=False) == [55, 55]


@figures
def perplexity_where_some_ranks_have_no_label(run):
    model, words = run.model(torch.nn.Embedding(6, 6)), torch.randint(6, (8, 2, 3))
    words[1:4, 1] = words[6:, 1] = -100
    total = count = 0
    for x, y in run.loader(TensorDataset(*words.unbind(1)), 4):
        tokens = (y >= 0).sum()
        total, count = total + run.sum(F.cross_entropy(model(x).mT, y) * tokens), count + run.sum(tokens)
    assert math.isfinite(total.item())
    return (total / count).exp().detach()


@figures
def a_ranking_of_all_rows_after_their_loop(run):
    batches = list(run.loader(TensorDataset(torch.randn(23), torch.rand(23) < 0.4), 10))
    scores, hits = map(torch.cat, zip(*batches, strict=True))
    return (scores[hits, None] > scores[~hits]).double().mean()


@pytest.mark.parametrize("n", [2, 4])
@figures.each()
def test_a_figure_is_one_devices(case, n):
    assert all(distance(found, plain(case)) < 1e-12 for found in figures.results(case, n))


@pytest.mark.parametrize(
    "others", ["model(x).mean().backward()", "run.sum(1)", "pass"], ids=["a read", "a call", "the end"]
)
def test_a_read_on_one_rank_ends_the_job_with_its_line_and_the_cure(tmp_path, others):
    script = f"""
        run = om.Run()
        model, x = run.model(torch.nn.Linear(1, 1)), run.split(torch.ones(4, 1))
        if run.is_main:
            print("began", time.time(), flush=True)
            print("got", x.mean().item())
        {others}
    """
    job = jobs.run(tmp_path, script, "--devices", "cpu")
    assert job.code != 0 and "got" not in job.out
    assert jobs.line_of(tmp_path, "x.mean().item()") in job.err and "run.gather(x)" in job.err
    assert time.time() - float(job.out.split("began")[1].split()[0]) < 60  # the timeout is 600
