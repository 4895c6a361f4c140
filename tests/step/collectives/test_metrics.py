"""A torchmetrics metric computes what it does on one device, with `run.metric` and without."""

import pickle

import pytest
import torch
import torchmetrics as tm
from ranks import Cases, distance, error_of, plain
from torch.utils.data import TensorDataset

import onemesh as om

cases, checks, own_rows = Cases(), Cases(), Cases(exact=False)
SCORES = torch.linspace(0, 40, 21, dtype=torch.float64).sin().abs()
LABELS = (torch.arange(21) % 3 == 0).long()
DATA = TensorDataset(SCORES, LABELS)


def adopted(run, metric):
    return run.metric(metric) if isinstance(run, om.Run) else metric


def classification(run):
    c = tm.classification
    members = [c.BinaryAccuracy(), c.BinaryPrecision(threshold=0.2), c.BinaryAUROC(), c.BinaryStatScores()]
    groups = isinstance(run, om.Run)  # after one row, torchmetrics would take different metrics for one
    return tm.MetricCollection(
        [*members, tm.MinMaxMetric(c.BinaryF1Score())], compute_groups=groups
    ).set_dtype(torch.float64)


@own_rows
@cases
def collections_in_batches_and_in_parts(run):
    results = []
    # The first batch leaves ranks without a row, and so does the last.
    for batches in ([[0], list(range(1, 20)), [20]], [[3, 4]]):
        metrics = adopted(run, classification(run))
        for one in (metrics, metrics.clone(), pickle.loads(pickle.dumps(metrics))):
            for _ in range(2):
                one.reset()
                for batch in run.loader(DATA, batch_sampler=batches):
                    for part in run.microbatches(batch, 4):
                        one.update(*part)
                results.append(one.compute())
    return results


@own_rows
@cases
def other_kinds_of_state(run):
    pairs = [tm.PearsonCorrCoef(), tm.SpearmanCorrCoef(), tm.R2Score(), tm.MeanSquaredError() + 1]
    singles = [tm.CatMetric(), tm.MaxMetric(), tm.SumMetric(), tm.MeanMetric()]
    retrieval, losses = adopted(run, tm.retrieval.RetrievalMAP()), adopted(run, tm.MeanMetric())
    for metric in (*pairs, *singles):
        adopted(run, metric)
    for scores, labels in run.loader(DATA, 10):
        for metric in pairs:
            metric.update(scores, labels + scores.square())
        for metric in singles:
            metric.update(scores)
        retrieval.update(scores, labels, indexes=(scores * 1000).long() % 2)
        losses.update(scores.mean())
    return [metric.compute() for metric in (*pairs, *singles, retrieval, losses)]


@own_rows
@cases
def a_call_gives_the_value_of_the_global_batch(run):
    metrics = [adopted(run, one) for one in (tm.MeanSquaredError(), tm.CatMetric())]
    model, values = run.model(torch.nn.Linear(1, 1)), []
    for scores, labels in run.loader(DATA, 10):
        loss = metrics[0](model(scores[:, None])[:, 0], labels.double())
        values += [run.backward(loss), metrics[1](scores), model.weight.grad.clone()]
    return values, [metric.compute() for metric in metrics]


@own_rows
@cases
def sharding_adds_filler_parts(run):
    run.model(torch.nn.Linear(2, 2), shard=True)
    called, updated = (adopted(run, tm.CatMetric()) for _ in range(2))
    for scores, _ in run.loader(DATA, 10):
        for part in run.microbatches(scores, 3):
            called(part)
            updated.update(part)
    return called.compute(), updated.compute()


@cases
def metrics_that_know_nothing_of_the_run(run):
    sums, called = tm.SumMetric(), tm.MeanSquaredError(dist_sync_on_step=True)
    members, lists = (
        classification(run),
        [tm.SpearmanCorrCoef(), tm.PearsonCorrCoef(), tm.KendallRankCorrCoef()],
    )
    texts, kept, values = tm.text.WordErrorRate(), tm.CatMetric(), []
    for scores, labels in run.loader(DATA, 10):
        members.update(scores, labels)
        values.append(called(scores, labels.double()))
        for metric in lists:
            metric.update(scores, labels + scores.square())
        for part in run.microbatches(scores, 2):
            sums.update(part)
            kept.update(part)
        texts.update([f"a {n}" for n in labels.tolist()], ["a 1"] * len(labels))
    return values, [metric.compute() for metric in (sums, called, members, *lists, texts, kept)]


@own_rows
def gathered_rows_are_refused(run):
    metric = run.metric(tm.classification.BinaryAccuracy())
    for scores, labels in run.loader(DATA, 21):
        whole = run.gather((scores, labels))
        assert "given gathered rows" in error_of(lambda whole=whole: metric.update(*whole))
        if run.world_size > 1:
            assert "gathered rows" in error_of(lambda whole=whole: metric(whole[0] > 0.5, whole[1].int()))
    if run.world_size > 1:
        metric.update(SCORES, LABELS)
        assert "each row 3 times" in error_of(metric.compute)
    assert "not a Linear" in error_of(lambda: run.metric(torch.nn.Linear(1, 1)))


@checks
def one_rank_can_evaluate_alone(run):
    metric = run.metric(tm.SumMetric())
    if run.is_main:
        with run.alone():
            for _, labels in run.loader(DATA, 10):
                metric.update(labels)
            assert metric.compute() == 7


@checks
def a_plain_value_that_differs_by_rank_is_refused_and_using_none_combines_it(run):
    metric, n = run.metric(tm.SumMetric()), run.world_size
    for _ in run.loader(DATA, 21):
        assert n == 1 or "run.using(None)" in error_of(lambda: metric.update(run.rank + 1))
        metric.reset()
        with run.using(None):
            metric.update(run.rank + 1)
    assert metric.compute() == n * (n + 1) // 2
    metric.reset()
    metric.update(run.rank + 1)
    assert metric.compute() == n * (n + 1) // 2


@checks
def a_total_after_its_loop_is_not_added_again(run):
    total = sum(labels.sum() for _, labels in run.loader(DATA, 10))
    metric, unadopted = run.metric(tm.SumMetric()), tm.SumMetric()
    metric.update(total)
    assert run.world_size == 1 or "do without `run.metric`" in error_of(metric.compute)
    unadopted.update(total)
    with run.using(None):
        assert unadopted.compute() == 7


@checks
def gathered_rows_count_once(run):
    metric = run.metric(tm.SumMetric())
    for _, labels in run.loader(DATA, 10):
        metric.update(run.gather(labels))
    assert metric.compute() == 7


def _agree(world, case, n):
    expected = plain(case)
    assert max(distance(found, expected) for found in world.results(case, n)) < 1e-7


@pytest.mark.filterwarnings("ignore:.*(samples in targets|will save all)")
@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_against_one_device(case, n):
    _agree(cases, case, n)


@pytest.mark.filterwarnings("ignore:.*(samples in targets|will save all)")
@pytest.mark.parametrize("case", [case for case in own_rows.all if case in cases.all])
def test_each_ranks_own_rows_against_one_device(case):
    _agree(own_rows, case, 3)


def test_gathered_rows_are_refused_where_each_rank_sees_its_own():
    assert own_rows.results(gathered_rows_are_refused, 3) == [None] * 3


@pytest.mark.parametrize("n", [1, 3])
@checks.each()
def test_on_ranks(case, n):
    assert checks.results(case, n) == [None] * n
