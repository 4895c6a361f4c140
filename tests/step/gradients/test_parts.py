"""A loader with `microbatch=` collates each part by itself."""

import math
from types import SimpleNamespace

import pytest
import torch
from ranks import Cases, distance, error_of, plain, weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence

cases, own_rows = Cases(), Cases(exact=False)
TEXTS = [torch.arange(n % 4 + 2) + n for n in range(12)]


def pack(texts):
    return {"ids": torch.cat(texts)[None]}


def pad(texts):
    return pad_sequence(texts, True), pad_sequence([torch.ones_like(text) for text in texts], True).bool()


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(16, 3), nn.Linear(3, 1))


def on_one_device(run):
    model = new_model()
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for texts in (TEXTS[:10], TEXTS[10:]):
        opt.zero_grad()
        model(pack(texts)["ids"]).square().mean().backward()
        opt.step()
    return weights(model)


def train_packed(run, dataset=TEXTS, shard=False, weighs=True, **options):
    model = run.model(new_model(), shard=shard)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for parts in run.loader(dataset, 10, collate_fn=pack, microbatch=3, **options):
        opt.zero_grad()
        for batch in parts:
            ids = batch.pop("ids")
            assert ids.numel() <= (3 + 4 + 5) * run.world_size
            run.backward(model(ids).square().mean(), weight=ids.numel() if weighs else None)
        opt.step()
    assert distance(weights(model), plain(on_one_device)) < 1e-12


@cases
@own_rows
def packed_parts_train_as_one_device_does(run):
    train_packed(run)
    train_packed(run, lambda: iter(TEXTS))
    train_packed(run, num_workers=1)


@cases
def packed_parts_are_weighed_by_their_tokens(run):
    train_packed(run, weighs=False)


@cases
@own_rows
def under_sharding_some_ranks_have_no_rows_in_a_part(run):
    train_packed(run, shard=True)


@cases
@own_rows
def the_parts_hold_each_row_once_and_can_be_read_again(run):
    numbers = torch.arange(11)
    loaders = [
        run.loader(torch.utils.data.TensorDataset(numbers), 10, microbatch=3),
        run.loader([(n,) for n in range(11)], 10, microbatch=3, whole_batch=True),
        run.loader(lambda: zip(numbers.split(10)), None, microbatch=3),
    ]
    for loader in loaders:
        found = []
        for parts in loader:
            mine = [x.tolist() for (x,) in parts]
            assert mine == [x.tolist() for (x,) in parts]
            assert [(run.batch.start, len(x)) for (x,) in parts] == [(x[0] % 10, len(x)) for x in mine]
            assert max(map(len, mine)) <= 3 * (run.world_size if run.batch.rows == 10 else 1)
            found += run.gather([n for part in mine for n in part])
        assert found == numbers.tolist()


@cases
@own_rows
def a_batch_that_cannot_be_cut_is_refused(run):
    collates = [
        pack,
        lambda texts: {**pack(texts), "y": torch.ones(len(texts))},
        lambda texts: (torch.cat(texts), torch.ones(len(texts))),
        lambda texts: (SimpleNamespace(x=torch.cat(texts)), torch.ones(len(texts))),
    ]
    for collate in collates:
        for batch in run.loader(TEXTS, 12, collate_fn=collate):
            assert "microbatch=" in error_of(lambda batch=batch: list(run.microbatches(batch, 2)))
    parts = run.microbatches((torch.ones(6, 5), torch.arange(5)[None], torch.tensor([0.5])), 1)
    assert {(*positions.shape, share.item()) for _, positions, share in parts} == {(1, 5, 0.5)}
    assert "positive integer, not 0" in error_of(lambda: run.loader(TEXTS, microbatch=0))
    for parts in run.loader(TEXTS, 12, collate_fn=pack, microbatch=2):
        with pytest.raises(AttributeError, match="loop over them"):
            parts.keys()
        assert "already" in error_of(lambda parts=parts: list(run.microbatches(parts, 1)))


@cases
def a_mean_over_each_parts_own_padding_is_refused_and_a_mask_cures_it(run):
    model = run.model(new_model())

    def trimmed(parts):
        for ids, mask in parts:
            run.backward(model(ids[:, : mask.sum(1).max()]).square().mean())

    for parts in run.loader(sorted(TEXTS, key=len), 12, collate_fn=pad, microbatch=1):
        said = error_of(lambda parts=parts: trimmed(parts))
        assert "by a mask" in said and "parts=" in said and model[1].bias.grad is None
        for ids, mask in parts:
            loss = run.backward(model(ids)[mask].square().mean())
    assert distance(loss, model(torch.cat(TEXTS)).square().mean()) < 1e-12


@cases
def a_part_without_backward_is_refused_and_weight_0_cures_it(run):
    model, x = run.model(new_model()), torch.arange(6)

    def step(weight):
        for number, part in enumerate(run.microbatches(x, 1)):
            if number or weight is not None:
                run.backward(model(part).mean() * (1.0 if number else math.nan), None if number else weight)

    assert "weight=0" in error_of(lambda: step(None)) and model[1].bias.grad is None
    step(0)
    assert model[1].bias.grad.item() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_on_ranks(case, n):
    plain(on_one_device)  # before any Run is active
    assert cases.results(case, n) == [None] * n


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@own_rows.each()
def test_on_each_ranks_own_rows(case):
    plain(on_one_device)
    assert own_rows.results(case, 3) == [None] * 3
