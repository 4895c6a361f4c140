"""Lanes give the same batches on any number of ranks, and each rank reads only its own."""

import copy
import functools
import itertools
import json
import random
import warnings

import pytest
import torch
from ranks import Cases, distance, error_of, weights
from torch import nn

import onemesh as om

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
cases = Cases()
LENGTHS = [0, 9, 3, 4, 1, 6]
ALL = sorted(100 * lane + row for lane, length in enumerate(LENGTHS) for row in range(length))


def in_order(lane, count):
    return iter(range(100 * lane, 100 * lane + LENGTHS[lane]))


def shuffled(lane, count):
    for row in random.sample(list(in_order(lane, count)), LENGTHS[lane]):
        yield torch.tensor([row, torch.rand(())])


class Keeps:
    def __init__(self, lane, count, reads=None):
        self.rows, self.place, self.reads = list(in_order(lane, count)), 0, [] if reads is None else reads

    def __iter__(self):
        for row in self.rows[self.place :]:
            self.place += 1
            self.reads.append(row)
            yield row

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def epoch(run, loader):
    return [run.gather(x).tolist() for x in loader]


@cases
def a_batch_holds_as_many_samples_of_each_lane_and_ended_lanes_leave_gaps(run):
    for each, options in itertools.product((1, 2), ({}, {"whole_batch": True})):
        lanes = [list(in_order(lane, 6)) for lane in range(6)]
        expected = [[row for lane in lanes for row in lane[at : at + each]] for at in range(0, 9, each)]
        found = []
        for x in run.loader(om.Lanes(in_order, 6), 6 * each, **options):
            assert run.batch.global_rows == len(x)
            found.append(x.tolist())
        assert found == expected
    lanes = om.Lanes(lambda lane, _: in_order(1 + 4 * lane, 2), 2)
    assert [len(x) for x in epoch(run, run.loader(lanes, 4, drop_last=True))] == [4, 4, 4]
    assert [len(x) for x in epoch(run, run.loader(lanes, 2))] == [2] * 6 + [1] * 3


@cases
def lanes_are_seeded_by_lane_and_epoch_whatever_the_workers(run):
    loader, workers = (run.loader(om.Lanes(shuffled, 6), 12, num_workers=n) for n in (0, 2))
    workers.load_state_dict(loader.state_dict())
    first, second = epoch(run, loader), epoch(run, loader)
    assert epoch(run, workers) == first != second
    rows, noise = zip(*itertools.chain(*first), strict=True)
    assert (sorted(rows), len(set(noise))) == (ALL, len(ALL))
    return first, second


@cases
def each_rank_reads_about_its_share(run):
    reads = []

    def make(lane, count):
        return (reads.append(row) or row for row in range(20))

    assert sum(run.sum(len(x)) for x in run.loader(om.Lanes(make, 12), 24)) == 240
    assert len(reads) == 240 // run.world_size


@cases
def a_model_trains_alike_with_dropout_batch_norm_and_parts(run):
    results = []
    for norm, size in ((nn.BatchNorm2d(1), None), (nn.Identity(), 1)):
        model = run.model(nn.Sequential(nn.Linear(2, 4), nn.Unflatten(1, (1, 2, 2)), norm, nn.Dropout()))
        opt = torch.optim.SGD(model.parameters(), 0.1)
        for batch in run.loader(om.Lanes(shuffled, 6), 12, microbatch=size):
            opt.zero_grad()
            for x in batch if size else [batch]:
                run.backward((model(x.sin()) - 1).square().mean())
            opt.step()
        results += weights(model)
    return results


@cases
def mistakes_are_named(run):
    lanes, several = om.Lanes(in_order, 6), run.world_size > 1
    refused = {
        "batch_size 8 is no multiple of the 6 lanes": lambda: run.loader(lanes, 8),
        "takes no shuffle": lambda: run.loader(lanes, 6, shuffle=True),
        "a function of (lane, count), not a list": lambda: om.Lanes([], 2),
        "count of lanes must be a positive integer": lambda: om.Lanes(in_order, 0),
        "must return an iterable, not a NoneType": lambda: list(
            run.loader(om.Lanes(lambda *_: None, 12), 12)
        ),
        "fewer files or shards": lambda: list(run.loader(om.Lanes(lambda lane, _: [][lane], 12), 12)),
        "epoch 0 of its data is empty": lambda: list(run.loader(om.Lanes(lambda *_: [], 2), 2)),
        "a count of 6 lanes, and has 3": lambda: run.loader(om.Lanes(in_order, 3), 6).load_state_dict(
            run.loader(lanes, 6).state_dict()
        ),
    }
    if several:
        refused["two ranks read lane 0"] = lambda: list(run.loader(om.Lanes(lambda *_: [run.rank] * 8, 1), 8))
    for words, action in refused.items():
        assert words in error_of(action)
    loader, other = run.loader(lanes, 6), run.loader(om.Lanes(lambda lane, n: in_order(5 - lane, n), 6), 6)
    for _, x in loader.steps(2):
        run.sum(x.sum())
    other.load_state_dict(loader.state_dict())
    assert "a lane now gives other rows" in error_of(lambda: list(other))


@cases
def a_generator_that_lanes_share_is_seeded_by_lane_unless_they_only_copy_it(run):
    shared, copied = random.Random(0), random.Random(0)

    def make(lane, count):
        rows = copy.deepcopy(copied).sample(range(24), 24)[lane::count]
        yield from ([row, shared.random() if at > 1 else -row] for at, row in enumerate(rows))

    loader, workers = (
        run.loader(om.Lanes(make, 6), 6, collate_fn=torch.tensor, num_workers=n) for n in (0, 2)
    )
    workers.load_state_dict(loader.state_dict())
    found = epoch(run, loader)
    rows, noise = zip(*itertools.chain(*found), strict=True)
    assert (sorted(rows), len(set(noise))) == (list(range(24)), 24)
    assert epoch(run, workers) == found
    return found


@pytest.mark.parametrize("n", [3, 4])
@cases.each()
def test_on_ranks(case, n):
    (expected,) = cases.results(case, 1)
    for found in cases.results(case, n):
        assert distance(found, expected) < 1e-9 if "trains" in case.__name__ else found == expected


def until(folder, stop, makers):
    """For each of several loaders, the batches from a resume up to step `stop`."""
    with om.Run(device="cpu") as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*shuffle buffer")
        loaders = [make(run) for make in makers]
        run.resume(folder, {"data": loaders})
        seen = [[run.gather(x).tolist() for _, x in loader.steps(stop)] for loader in loaders]
        run.save(folder, {"data": loaders})
        return seen


def on_changing_ranks(folder, makers, stops):
    """The batches of an unbroken run on one rank, which runs on other numbers of ranks must repeat."""
    expected = until(folder / "whole", stops[-1][1], makers)
    runs = [om.launch(functools.partial(until, folder / "stopped", stop, makers), n)[-1] for n, stop in stops]
    assert [list(itertools.chain(*pieces)) for pieces in zip(*runs, strict=True)] == expected
    return expected


def test_a_resume_on_other_ranks_loses_and_repeats_no_row(tmp_path):
    makers = [
        lambda run: run.loader(om.Lanes(shuffled, 6), 12),
        lambda run: run.loader(om.Lanes(shuffled, 6), 6, num_workers=run.world_size % 2),
        lambda run: run.loader(om.Lanes(Keeps, 6), 12, resume="state", num_workers=run.world_size % 2),
    ]
    on_changing_ranks(tmp_path, makers, [(3, 2), (4, 4), (2, 7)])


def test_lanes_replay_without_collating_or_go_on_at_once(tmp_path):
    reads, collated = {"replay": [], "state": []}, []

    def make(resume, run):
        lanes = om.Lanes(functools.partial(Keeps, reads=reads[resume]), 6)
        return run.loader(
            lanes, 12, resume=resume, collate_fn=lambda r: collated.extend(r) or torch.tensor(r)
        )

    makers = [functools.partial(make, resume) for resume in reads]
    until(tmp_path, 3, makers)
    for one in (*reads.values(), collated):
        one.clear()
    assert until(tmp_path, 4, makers) == [[[106, 107]]] * 2
    assert (len(reads["replay"]), reads["state"], set(collated)) == (len(ALL) - 1, [106, 107], {106, 107})


def test_an_epoch_that_an_earlier_release_began_keeps_the_lanes_own_generators():
    plain, own = random.Random(0), random.Random(0)
    rows = [plain.random() for _ in range(3)]
    with om.Run(device="cpu") as run:
        loader = run.loader(om.Lanes(lambda *_: (own.random() for _ in rows), 1), 1)
        cursor = {"batch": 1, "checksum": None, "states": None}
        loader.load_state_dict(loader.state_dict() | {"batch": 1, "step": 1, "cursor": cursor})
        assert [x.item() for x in loader] == rows[1:]


def test_a_hugging_face_stream_of_files(tmp_path):
    import datasets

    files = [tmp_path / f"{lane}.jsonl" for lane in range(1, 6)]
    for lane, file in enumerate(files, 1):
        file.write_text("\n".join(json.dumps({"id": row}) for row in in_order(lane, 6)))

    def lines(files):
        return (json.loads(line) for file in files for line in file.read_text().splitlines())

    def ids(rows):
        return torch.tensor([row["id"] for row in rows])

    def make(mix, run, **options):
        stream = datasets.IterableDataset.from_generator(lines, gen_kwargs={"files": files})
        lanes = om.Lanes(lambda lane, count: mix(stream.shard(count, lane)), 2)
        return run.loader(lanes, 6, collate_fn=ids, num_workers=2 * (run.world_size == 3), **options)

    makers = [
        functools.partial(make, lambda lane: lane.shuffle(seed=0, buffer_size=4)),
        functools.partial(make, lambda lane: lane, resume="state"),
    ]
    mixed, kept = on_changing_ranks(tmp_path, makers, [(3, 2), (2, 8)])
    assert mixed[:2] != mixed[6:]
    assert sorted(itertools.chain(*mixed[:6])) == sorted(itertools.chain(*kept[:6])) == ALL
