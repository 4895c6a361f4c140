"""A loader with `microbatch=` collates each part by itself, and says where the rows are in what it gives."""

from types import SimpleNamespace

import pytest
import torch
from onemesh.step.current.given import fields
from ranks import Cases, distance, error_of, plain, weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence

cases = Cases()
TEXTS = [torch.arange(n % 4 + 2) + n for n in range(12)]


def pack(texts):
    return {"ids": torch.cat(texts)[None]}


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


def train_packed(run, dataset=TEXTS, shard=False, **options):
    model = run.model(new_model(), shard=shard)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for parts in run.loader(dataset, 10, collate_fn=pack, microbatch=3, **options):
        opt.zero_grad()
        for batch in parts:
            ids = batch.pop("ids")
            assert ids.numel() <= 3 + 4 + 5
            run.backward(model(ids).square().mean(), weight=ids.numel())
        opt.step()
    assert distance(weights(model), plain(on_one_device)) < 1e-12


@cases
def packed_parts_train_as_one_device_does(run):
    train_packed(run)
    train_packed(run, lambda: iter(TEXTS))
    train_packed(run, num_workers=1)


@cases
def under_sharding_some_parts_are_fillers(run):
    train_packed(run, shard=True)


@cases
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
            assert max(map(len, mine)) <= 3
            found += run.gather([n for part in mine for n in part])
        assert found == numbers.tolist()


@cases
def a_batch_that_cannot_be_cut_is_refused(run):
    collates = [
        pack,
        lambda texts: {**pack(texts), "y": torch.ones(len(texts))},
        lambda texts: {"ids": torch.cat(texts)[:6].view(1, -1) if len(texts) > 2 else 1 / 0},
        lambda texts: (torch.cat(texts), torch.ones(len(texts))),
        lambda texts: (SimpleNamespace(x=torch.cat(texts)), torch.ones(len(texts))),
        lambda texts: torch.ones(12 // run.world_size, len(texts)),
    ]
    for collate in collates:
        for batch in run.loader(TEXTS, 12, collate_fn=collate):
            assert "microbatch=" in error_of(lambda batch=batch: list(run.microbatches(batch, 2)))
    if run.world_size > 1:
        assert "microbatch=" in error_of(
            lambda: list(run.loader(TEXTS, 6, collate_fn=pack, whole_batch=True))
        )
    assert "positive integer, not 0" in error_of(lambda: run.loader(TEXTS, microbatch=0))
    for parts in run.loader(TEXTS, 12, collate_fn=pack, microbatch=2):
        with pytest.raises(AttributeError, match="loop over them"):
            parts.keys()
        assert "already" in error_of(lambda parts=parts: list(run.microbatches(parts, 1)))


@cases
def listeners_learn_along_which_dim_each_tensor_grows(run):
    def collate(texts):
        graph = SimpleNamespace(atoms=torch.cat(texts), edges=torch.cat(texts).expand(2, -1))
        return {
            **pack(texts),
            "graph": graph,
            "time": pad_sequence(texts),
            "scale": torch.ones(3),
            "each": texts,
        }

    told = []
    run._state.events.rows_given.listen(
        lambda batch, given: told.append((given.number, given.cut, given.dims))
    )
    run._state.events.rows_end.listen(lambda: told.append("end"))
    for parts in run.loader(TEXTS[: 2 * run.world_size], 12, collate_fn=collate, microbatch=1):
        assert ["['each'][0]" in fields(part) for part in parts] == [True, True]
    dims = {"['ids']": 1, "['graph'].atoms": 0, "['graph'].edges": 1, "['time']": 1, "['scale']": None}
    assert told == ["end", (None, False, dims), (0, True, dims), (1, True, dims), "end", "end", "end"]
    run.split((torch.ones(6, 2), torch.ones(1, 2)))
    assert told[-1] == (0, False, {"[0]": 0, "[1]": None})


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_on_ranks(case, n):
    plain(on_one_device)  # before any Run is active
    assert cases.results(case, n) == [None] * n
