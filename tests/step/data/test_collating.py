"""A loader gives one device's batch for any collate function, and a rank holds only its part of it."""

import contextlib
import functools
import itertools
import re
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from collates import COUNT, DRAWS, KEEPS, MIXES, WIDTH, decode, image, pads, speech, tokens
from ranks import THOROUGH, Cases, error_of, float64, on_ranks
from shards import calls
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import onemesh as om
from onemesh._util import pytree
from onemesh._util.fields import attributes, fields
from onemesh.job.comm import wire
from onemesh.step.data import row_slicing, sample_pickling
from onemesh.tensor import redistribute
from onemesh.tensor.sharded import is_sharded, unwrap

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::onemesh.SpeedWarning")
everywhere, cases, on_a_mesh = Cases(), Cases(), Cases(mesh="shard=2,tensor=2")
LINES = itertools.count(1)
EXACT = KEEPS | MIXES
SIZES = {1: 9, 2: 4, 3: 9, 4: 3}  # by ranks: as many rows on a rank as fields or channels, or none


def available(*names):
    """All, except `geometric` where torch_geometric cannot be imported."""
    return [name for name in names if name != "geometric" or name in KEEPS]


SOME = "default_of_records", "default_of_mixed_types", "sorts", "geometric", "local", "keeps_odd_tensors"


class Samples(data.Dataset):
    def __init__(self, sample, count=COUNT):
        self.sample, self.count, self.asked = sample, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index >= self.count:
            raise IndexError
        self.asked.append(index)
        return self.sample(index)


class Streamed(data.IterableDataset):
    def __init__(self, sample):
        self.sample = sample

    def __iter__(self):
        return map(self.sample, range(COUNT))


def spelled(x):
    """All types, shapes and values in a batch."""
    if isinstance(x, torch.Tensor):
        x = redistribute.whole(x)
        return type(x), x.dtype, x.shape, x.detach().to_dense().double().numpy().tobytes()
    if isinstance(x, np.ndarray):
        return x.dtype, x.tolist()
    members = x.to_dict() if hasattr(x, "stores") else pytree.children(x)
    members = attributes(x) or None if members is None else members
    return x if members is None else (type(x), {name: spelled(one) for name, one in members.items()})


@functools.cache
def expected(name, size):
    sample, collate = EXACT[name]
    return spelled(list(data.DataLoader(Samples(sample), size, collate_fn=collate)))


def own_rows(run, size):
    batches = [range(COUNT)[start : start + size] for start in range(0, COUNT, size)]
    return [
        batch[row] for batch in batches for row in row_slicing.share(len(batch), run.rank, run.world_size)
    ]


def large(batch):
    return [x for x in fields(batch).values() if x.is_floating_point() and x.numel() >= 1024]


@contextlib.contextmanager
def waits(run):
    """Counts the calls to other ranks, and the bytes that this rank's objects take."""
    counts, dumps = run._state.mesh.job.call_log.counts, wire.dumps
    found = {"calls": -sum(counts.values()), "bytes": 0}

    def counted(*args):
        found["bytes"] = max(found["bytes"], len(message := dumps(*args)))
        return message

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "dumps", counted)
        yield found
    found["calls"] += sum(counts.values())


@everywhere
def batches_are_those_of_a_dataloader_also_after_their_loop(run):
    size = SIZES[run.world_size]
    for name, (sample, collate) in EXACT.items():
        batches = list(run.loader(Samples(sample), size, collate_fn=collate))
        assert spelled(batches) == expected(name, size), name
        assert run.world_size > 1 or not any(map(is_sharded, fields(batches).values()))


@everywhere
def a_rank_reads_and_holds_only_its_own_large_tensors(run):
    faults = []
    for name, (sample, collate) in KEEPS.items():
        made, dataset, is_own = [], Samples(sample), collate is data.default_collate or name == "local"

        def watched(samples, collate=collate, made=made):
            made.append(collate(samples))
            return made[-1]

        loader = run.loader(dataset, 8, collate_fn=collate if is_own else watched)
        with calls() as moved, waits(run) as sent:
            batches = list(loader)
        filler = [8] * (is_own and run.rank == 3)
        mine, several = [unwrap(x)[0] for x in large(batches[0])], run.world_size > 1
        checks = {
            "reads": dataset.asked == own_rows(run, 8) + filler,
            "gathers": not moved,
            "sends": sent["bytes"] < 16_000,
            "makes": not several or all(map(is_sharded, large([made, batches]))),
            "holds": sum(x.untyped_storage().nbytes() for x in mine) * run.world_size
            <= 1.7 * sum(x.nbytes for x in large(batches[0])),
        }
        faults += [f"{name} {what} too much" for what, holds in checks.items() if not holds]
    assert faults == []


@cases
def other_sources_and_workers_give_the_same(run):
    for name in available(*SOME) if THOROUGH else SOME[::2]:
        sample, collate = EXACT[name]
        sources = [
            (list(Samples(sample)), {}),
            (data.Subset(Samples(sample), range(COUNT)), {"num_workers": 1}),
            (Samples(sample), {"whole_batch": True}),
            (Streamed(sample), {"num_workers": name == "sorts"}),
            (om.Lanes(lambda *_, sample=sample: Streamed(sample), 1), {}),
        ]
        for number, (source, options) in enumerate(sources):
            if name != "keeps_odd_tensors" or "num_workers" not in options:
                loader = run.loader(source, 5, collate_fn=collate, **options)
                assert spelled(list(loader)) == expected(name, 5), (name, number)


@on_a_mesh
def ranks_along_the_tensor_axis_hold_the_same_rows(run):
    for name, source in itertools.product(available(*SOME), (Samples, Streamed)):
        batches = list(run.loader(source(EXACT[name][0]), 5, collate_fn=EXACT[name][1]))
        assert spelled(batches) == expected(name, 5), name
    dataset = Samples(speech, 4)
    for source in dataset, om.Lanes(lambda lane, _: [dataset[lane]], 4):
        assert [unwrap(x)[0].shape for x, *_ in run.loader(source, 4, collate_fn=pads)] == [(2, 90, WIDTH)]
    assert dataset.asked == ([2, 3] if run.rank >= 2 else [0, 1]) * 2


@cases
def draws_do_not_depend_on_ranks_or_workers(run):
    found = {}
    for name, (sample, collate) in DRAWS.items():
        loader, stream = (run.loader(kind(sample), 5, collate_fn=collate) for kind in (Samples, Streamed))
        found[name] = [spelled(list(one)) for one in (loader, loader, stream)]
        assert found[name][0] != found[name][1], name

    # Workers are costly to start, so one runs all the functions that see the whole batch.
    samples, functions = zip(*(pair for name, pair in DRAWS.items() if name != "local_draws"), strict=True)

    def all_of_them(rows):
        return [collate(list(one)) for collate, one in zip(functions, zip(*rows, strict=True), strict=True)]

    for sample, collate in (lambda index: [one(index) for one in samples], all_of_them), DRAWS["local_draws"]:
        loader, other = (run.loader(Samples(sample), 5, collate_fn=collate, num_workers=n) for n in (0, 1))
        other.load_state_dict(loader.state_dict())
        assert spelled(list(other)) == spelled(list(loader))
    _, numbers = next(iter(run.loader(Samples("n{}".format), 9, collate_fn=DRAWS["local_draws"][1])))
    assert len(set(numbers)) == 9
    return found


@cases
def a_local_collate_function_gets_only_this_ranks_samples(run):
    got = set()
    collate = om.local_map(lambda paths: got.update(paths) or decode(paths))
    for source in Samples("n{}".format), Streamed("n{}".format):
        list(run.loader(source, 7, collate_fn=collate))
    assert got == {f"n{row}" for row in own_rows(run, 7)}
    refused = {
        "batch is [rows, ": lambda rows: torch.ones(len(rows), max(rows)),
        "batch['count'] is ": lambda rows: {"x": torch.tensor(rows), "count": sum(rows)},
        "must put the rows on dim 0": lambda rows: torch.ones(7, len(rows)),
    }
    for words, function in refused.items() if run.world_size > 1 else ():
        loader = run.loader(range(8), 8, collate_fn=om.local_map(function))
        assert words in error_of(lambda loader=loader: list(loader))


class Batched(data.Dataset):
    def __len__(self):
        return COUNT

    def __getitems__(self, indices):
        return [torch.tensor(indices), -torch.tensor(indices)]


class InPlace:
    def __init__(self):
        self.order = list(range(COUNT))

    def __iter__(self):
        self.order = self.order[3:] + self.order[:3]
        return iter(self.order)


@cases
def samples_that_cannot_be_sent_are_read_by_all(run):
    def locked(index):
        return index, threading.Lock() if index == 5 else None

    def collate(samples):
        return torch.tensor([index for index, _ in samples])

    for workers in (0, 1):
        ours = run.loader(Samples(locked), 4, collate_fn=collate, sampler=InPlace(), num_workers=workers)
        theirs = data.DataLoader(Samples(locked), 4, collate_fn=collate, sampler=InPlace())
        assert spelled([*ours, *ours]) == spelled([*theirs, *theirs])
    lanes = om.Lanes(lambda lane, _: map(locked, range(lane, 8, 4)), 4)
    assert [x.tolist() for x in run.loader(lanes, 4, collate_fn=collate)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    lanes = om.Lanes(lambda lane, _: map(locked, [lane, 5] if lane == 2 else [lane]), 3)
    assert [x.tolist() for x in run.loader(lanes, 3, collate_fn=om.local_map(collate))] == [[0, 1, 2], [5]]
    for loader in (run.loader(Batched(), 4, collate_fn=list), data.DataLoader(Batched(), 4, collate_fn=list)):
        assert [y.tolist() for _, y in loader] == [[0, -1, -2, -3], [-4, -5, -6, -7], [-8, -9, -10]]
    weights = torch.ones(COUNT, 2, requires_grad=True)
    for x in run.loader(Samples(weights.__getitem__), COUNT, collate_fn=torch.stack):
        assert torch.autograd.grad(x.square().sum(), weights)[0].tolist() == [[2, 2]] * COUNT


@cases
def ranks_without_a_secret_send_no_pickle(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "_key", None)
        for name in ("makes_a_dataclass", "local", "converts_images"):
            dataset = Samples(EXACT[name][0])
            assert spelled(list(run.loader(dataset, 7, collate_fn=EXACT[name][1]))) == expected(name, 7)
            assert (dataset.asked == own_rows(run, 7)) == (name != "converts_images" or run.world_size == 1)
        data_, *_ = sample_pickling.PickledSamples([speech(0)]).message(None)
        assert data_.startswith(b"[[")


@cases
def the_ranks_meet_at_most_once_for_a_batch(run):
    tensors = data.TensorDataset(torch.ones(40, 2048), torch.arange(40))
    lanes = om.Lanes(lambda *_: map(speech, [0, 1] * 5), 4)
    loaders = [
        (0, tensors, None),
        (0, data.Subset(tensors, range(40)), None),
        (0, [speech(1)] * 40, pads),
        (0, [tokens(1)] * 40, pad_sequence),
        (0, lambda: map(image, range(40)), None),
        (1, Samples(image, 40), None),
        (1, Samples(lambda index: speech(index % COUNT), 40), pads),
        (1, lanes, pads),
        (1, om.Lanes(lambda *_: map(image, range(10)), 4), None),
    ]
    for number, (most, source, collate) in enumerate(loaders):
        batches = iter(run.loader(source, 4, collate_fn=collate))
        assert len(list(itertools.islice(batches, 5))) == 5  # streams are compared more often at first
        with waits(run) as made:
            assert len(list(itertools.islice(batches, 3))) == 3
        assert made["calls"] == 3 * most * (run.world_size > 1), number
        batches.close()
    loader = run.loader(
        Samples(lambda _: speech(1), 8), 4, collate_fn=lambda rows: [x.numpy() for x, _ in rows]
    )
    with calls() as gathers:
        assert len(list(loader)) == 2
    assert len(gathers) == 4 * (run.world_size > 1)  # after that, they are sent at once


def speed_warnings(run, source, **options):
    """Those of all ranks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", om.SpeedWarning)
        line = next(LINES)  # a job gets each warning once for a line
        list(eval(compile("\n" * (line - 1) + "run.loader(source, 4, **options)", "script.py", "eval")))
    assert all((one.filename, one.lineno) == ("script.py", line) for one in caught)
    said = [str(one.message) for one in caught]
    with run.using(None):
        return run.gather(said)


@cases
def a_collate_function_that_makes_every_rank_do_all_is_named_once(run):
    def heavy(index):
        return torch.ones(2100 + index, WIDTH)

    def decodes(paths):
        return torch.stack([heavy(0) for _ in paths])

    def thinks(samples):
        end = time.thread_time() + 0.06
        while time.thread_time() < end:
            pass
        return torch.tensor(samples)

    def into_zeros(samples):
        padded = torch.zeros(len(samples), 2200, WIDTH)
        for row, one in enumerate(samples):
            padded[row, : len(one)] = one
        return padded

    slow = [
        (Samples(str), decodes),
        (Streamed(str), decodes),
        (Samples(int), thinks),
        (Samples(lambda _: heavy(0).numpy()), lambda arrays: torch.tensor([one[0, 0] for one in arrays])),
        (Samples(heavy), lambda samples: torch.linalg.svdvals(pad_sequence(samples, True).flatten(1))),
    ]
    for number, (source, collate) in enumerate(slow):
        said = speed_warnings(run, source, collate_fn=collate)
        named = ["om.local_map" in text for text in said]
        assert named == [True] * (run.world_size > 1), (number, said)
    quick = [
        (Samples(str), {"collate_fn": om.local_map(decodes)}),
        (Samples(str), {"collate_fn": decodes, "whole_batch": True}),
        (Samples(heavy), {"collate_fn": into_zeros}),
        (Streamed(heavy), {"collate_fn": pad_sequence}),
        (Streamed(lambda _: heavy(0).numpy()), {}),
        (Samples(lambda _: heavy(0).numpy()), {}),
    ]
    assert [speed_warnings(run, source, **options) for source, options in quick] == [[]] * len(quick)


@cases
def a_data_set_may_be_made_of_earlier_batches(run):
    def features():
        return torch.cat([2 * x for x in run.loader(torch.arange(22.0).view(COUNT, 2), 4)])

    kept = features()
    holder = Samples(None)
    holder.sample, holder.labels = lambda index: holder.labels[index], features()[:, 0]
    for dataset, workers in (data.TensorDataset(features()), 0), (list(features()), 1), (holder, 0):
        loader = run.loader(dataset, 5, sampler=range(COUNT)[::-1], num_workers=workers)
        found = torch.cat(
            [pytree.tensors(batch)[0].reshape(-1, 1 if dataset is holder else 2) for batch in loader]
        )
        assert found[:, 0].tolist() == list(range(40, -1, -4))
    hidden = Samples(lambda index: kept[index])
    if run.world_size > 1:
        assert "run.gather(x)" in error_of(lambda: list(run.loader(hidden, 5)))
    kept = run.gather(kept)
    assert torch.equal(torch.cat(list(run.loader(hidden, 5))), kept)


@cases
def microbatches_hold_the_rows_of_the_uncut_batch(run):
    def parts(source, collate, **options):
        loader = run.loader(source, 9, collate_fn=collate, **options)
        found = [[pytree.map_tensors(redistribute.whole, part) for part in parts] for parts in loader]
        return found[0]

    def time_first(samples):
        return pad_sequence([torch.full((9,), one) for one in samples])

    def scales(samples):
        return torch.cat(samples)[None] * torch.rand(())

    def masks(samples):
        return torch.cat(samples)[None] * torch.rand(len(samples)).sum()

    whole, size = pads(list(map(speech, range(9)))), 2 * run.world_size
    for source, workers in (Samples(speech), 0), (Samples(speech), 1), (Streamed(speech), 0):
        found = parts(source, pads, microbatch=2, num_workers=workers)
        assert spelled(tuple(map(torch.cat, zip(*found, strict=True)))) == spelled(whole)
    for name in available("geometric", "local", "default_of_records", "with_flattening"):
        sample, collate = KEEPS[name]
        loader = run.loader(Samples(sample, 9), 9, collate_fn=collate, microbatch=2)
        assert [spelled(list(one)) for one in loader] == [
            spelled(list(data.DataLoader(Samples(sample, 9), size, collate_fn=collate)))
        ], name
    assert spelled(parts(Samples(speech), pads, parts=3)) == spelled(
        list(data.DataLoader(Samples(speech, 9), 3, collate_fn=pads))
    )
    assert torch.cat(parts(range(9), time_first, microbatch=2), 1).tolist() == [list(range(9))] * 9
    scaled = torch.cat(parts(Samples(tokens), scales, microbatch=2), 1) / torch.cat(list(Samples(tokens, 9)))
    assert scaled.std() < 1e-12
    assert "parts=" in error_of(lambda: parts(Samples(tokens), masks, microbatch=2))
    return spelled(parts(Samples(tokens), masks, parts=2))


@pytest.mark.parametrize("n", [1, 2, 3, 4] if THOROUGH else [1, 4])
@everywhere.each()
def test_on_any_ranks(case, n):
    with float64():
        for name in EXACT:
            expected(name, SIZES[n])  # once, for the ranks to inherit
    assert everywhere.results(case, n) == [None] * n


@cases.each()
def test_on_one_and_three_ranks(case):
    assert cases.results(case, 1) * 3 == cases.results(case, 3)


@on_a_mesh.each()
def test_with_a_tensor_axis(case):
    assert on_a_mesh.results(case, 4) == [None] * 4


def refuses(samples):
    if 3 in samples:
        raise ValueError("sample 3 is broken")
    return torch.tensor(samples)


def looks_up(samples):
    return torch.stack([torch.nn.functional.embedding(ids, torch.ones(3, 1)) for ids in samples])


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Samples(int), {"collate_fn": refuses}),
        (Samples(int), {"collate_fn": om.local_map(refuses), "num_workers": 1}),
        (Samples(lambda index: refuses([index])), {"collate_fn": torch.cat}),
        (Samples(lambda index: torch.full((9000,), index)), {"collate_fn": looks_up}),
    ],
    ids=["on all ranks", "in one worker", "in the data set", "on the owner"],
)
def test_a_fault_in_one_sample_ends_the_job_with_one_report(dataset, options):
    with pytest.raises(om.Error) as caught:
        on_ranks(2, lambda run: len(list(run.loader(dataset, 4, **options))), timeout=60)
    assert len(re.findall("Error: (sample 3 is broken|index out of range)", str(caught.value))) == 1
