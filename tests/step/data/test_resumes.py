"""A resume gives the rows of an unbroken run, or is refused."""

import itertools
import random

import pytest
import torch
from ranks import distance, error_of, float64, warnings_of, weights
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import onemesh as om

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "error::onemesh.ExactnessWarning"
)


class InPlace:
    def __init__(self):
        self.order = list(range(6))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class OwnGenerator:
    def __init__(self):
        self.generator = random.Random(1)

    def __iter__(self):
        return (self.generator.randrange(6) for _ in range(6))


class CountsEpochs:
    passes = 0

    def __iter__(self):
        yield from ((index + self.passes) % 6 for index in range(6))
        self.passes += 1


class Endless:
    def __init__(self):
        self.indices = itertools.cycle(range(5))

    def __iter__(self):
        return itertools.islice(self.indices, 6)


class Uneven(data.IterableDataset):
    """Its first worker has far fewer samples than the others."""

    def __iter__(self):
        info = data.get_worker_info()
        worker = info.id if info else 0
        return iter(range(100 * worker, 100 * worker + (7 if worker else 2)))


class Keeps(data.IterableDataset):
    """It draws its order when it is first asked for a sample, and noise for each."""

    def __init__(self, draws):
        self.draws, self.place, self.start, self.reads = draws, 0, 0, 0

    def __iter__(self):
        info = data.get_worker_info()
        rows = range(100 * info.id, 100 * info.id + 3 + 4 * info.id) if info else range(9)
        rows = random.sample(rows, len(rows)) if self.draws else rows
        self.place, self.start = self.start, 0
        for row in rows[self.place :]:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield row + random.random() / 2 if self.draws else row

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


def rows(make, folder, *stops):
    """What runs that each resume, go on to the next of `stops`, and save, see together."""
    seen = []
    for stop in stops:
        with om.Run(device="cpu") as run:
            state = {"data": make(run)}
            run.resume(folder, state)
            seen += [x.tolist() for _, x in state["data"].steps(stop)]
            run.save(folder, state)
    return seen


def unbroken(make, *stops):
    with om.Run(device="cpu") as run:
        loader = make(run)
        return [x.tolist() for stop in stops for _, x in loader.steps(stop)]


@pytest.mark.parametrize("sampler", [InPlace, OwnGenerator, CountsEpochs, Endless])
def test_a_sampler_with_state_of_its_own_goes_on_exactly(tmp_path, sampler):
    def make(run):
        return run.loader(range(6), 2, sampler=sampler())

    expected = unbroken(make, 13)
    assert expected[:3] != expected[3:6]
    assert rows(make, tmp_path, 1, 4, 6, 8, 13) == unbroken(make, 4, 5, 13) == expected


def test_such_a_sampler_goes_on_between_epochs_and_under_workers(tmp_path):
    def epochs(folder, *stops):
        seen = []
        for stop in stops:
            with om.Run(device="cpu") as run:
                state = {"data": (loader := run.loader(range(6), 2, sampler=OwnGenerator()))}
                run.resume(folder, state)
                seen += [x.tolist() for _ in loader.epochs(stop) for x in loader]
                run.save(folder, state)
        return seen

    expected = epochs(tmp_path / "whole", 3)
    assert epochs(tmp_path / "stopped", 1, 2, 3) == expected
    assert (
        unbroken(lambda run: run.loader(range(6), 2, sampler=OwnGenerator(), num_workers=1), 4, 9) == expected
    )


def test_a_sampler_that_the_script_restores_is_not_moved_twice(tmp_path):
    seen = []
    for folder, stop in [("whole", 3), ("stopped", 2), ("stopped", 3)]:
        with om.Run(device="cpu") as run:
            loader = run.loader(range(6), 6, sampler=(sampler := OwnGenerator()))
            run.resume(tmp_path / folder, state := {"data": loader, "generator": sampler.generator})
            seen += [x.tolist() for _ in loader.epochs(stop) for x in loader]
            run.save(tmp_path / folder, state)
    assert seen[:3] == seen[3:]


def test_a_used_sampler_that_cannot_go_back_is_warned_of():
    with om.Run(device="cpu") as run:
        loader = run.loader(range(6), 6, sampler=OwnGenerator())
        states = [loader.state_dict() for _ in range(3) if list(loader)]
        loader.load_state_dict(states[0])
        assert ["Resume a new one" in text for text in warnings_of(lambda: list(loader))] == [True]


def in_fours(size):
    return [list(range(start, start + size)) for start in range(0, 16, size)]


CHANGES = {
    "num_workers was 2 and is 1": [{"dataset": Uneven(), "batch_size": 2, "num_workers": n} for n in (2, 1)],
    "batch_size 2 and is one with batch_size 4": [
        {"dataset": range(16), "batch_sampler": data.BatchSampler(range(16), n, False)} for n in (2, 4)
    ],
    "its sampler now gives other rows": [
        {"dataset": range(16), "batch_sampler": in_fours(n)} for n in (2, 4)
    ],
    "sampler was None and is given": [{"dataset": range(16), "sampler": one} for one in (None, range(16))],
    "name was None and is a": [{"dataset": range(16), "shuffle": True, "name": one} for one in (None, "a")],
    "the stream now gives other rows": [{"dataset": lambda n=n: iter(range(n, 16))} for n in (0, 1)],
    "after 3 batch(es) of epoch 0": [{"dataset": lambda n=n: iter(range(n))} for n in (16, 2)],
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_resume_that_would_repeat_or_skip_rows_is_refused(tmp_path, words):
    before, after = (lambda run, options=options: run.loader(**options) for options in CHANGES[words])
    rows(before, tmp_path, 3)
    error = error_of(lambda: rows(after, tmp_path, 5))
    assert error.startswith("CheckpointError")
    assert words in error
    assert rows(before, tmp_path, 5) == unbroken(before, 5)[3:]
    assert 'resume="epoch"' in error
    again = rows(lambda run: run.loader(**CHANGES[words][1], resume="epoch"), tmp_path, 7)
    assert again == unbroken(after, 2)


@pytest.mark.parametrize("other", [6, 4, 10])
def test_zipped_loaders_go_on_from_any_batch(tmp_path, other):
    def pairs(folder, stop=None):
        with om.Run(device="cpu") as run:
            a, b = (run.loader(range(n), 2, shuffle=True, name=name) for n, name in [(6, "a"), (other, "b")])
            run.resume(folder, {"data": [a, b]})
            iter(b)  # as a library may, to see whether it can
            seen = []
            for epoch in a.epochs(3):
                for x, y in zip(a, b, strict=False):
                    seen.append((epoch, x.tolist(), y.tolist()))
                    if len(seen) == stop:
                        run.save(folder, {"data": [a, b]})
                        return seen
            return seen

    expected = pairs(tmp_path / "whole")
    for stop in (1, 2, 3):
        assert pairs(tmp_path / str(stop), stop) + pairs(tmp_path / str(stop)) == expected


def test_a_stream_replays_without_collating_what_it_drops(tmp_path):
    collated = []

    def make(run):
        return run.loader(
            lambda: iter(range(99)), 3, collate_fn=lambda r: collated.extend(r) or torch.tensor(r)
        )

    rows(make, tmp_path, 20)
    collated.clear()
    assert rows(make, tmp_path, 21) == [[60, 61, 62]]
    assert set(collated) == {60, 61, 62}


def test_workers_that_end_early_do_not_disturb_a_replay(tmp_path):
    def make(run):
        return run.loader(Uneven(), 2, num_workers=2)

    assert rows(make, tmp_path, 1, 4, 7) == unbroken(make, 7)


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.parametrize(
    ("size", "workers", "stops"), [(2, 0, (1, 3, 5, 7)), (1, 0, (1, 2, 9)), (2, 2, (1, 5))]
)
def test_a_stream_goes_on_from_its_own_state(tmp_path, draws, size, workers, stops):
    def make(run):
        return run.loader(Keeps(draws), size, num_workers=workers, resume="state")

    with pytest.warns(om.CheckpointWarning, match="shuffle buffer"):
        assert rows(make, tmp_path, *stops, 11) == unbroken(make, 11)


@pytest.mark.filterwarnings("ignore::onemesh.CheckpointWarning")
def test_it_does_so_at_once(tmp_path):
    rows(lambda run: run.loader(Keeps(False), 2, resume="state"), tmp_path, 3)
    stream = Keeps(False)
    assert rows(lambda run: run.loader(stream, 2, resume="state"), tmp_path, 4) == [[6, 7]]
    assert stream.reads == 2


def trained(folder, stop, exact):
    """Models after six steps of each kind of loop, each of which is saved after every step."""

    def collate(texts):
        return pad_sequence(texts, True) + torch.rand(len(texts), 1, 1)

    texts, found = [torch.full((n % 3 + 1, 1024), n / 9) for n in range(7)], []
    for loop in ("steps", "epochs", "split"):
        with float64(), om.Run(device="cpu", exact=exact) as run:
            model = run.model(torch.nn.Sequential(torch.nn.Linear(1024, 3), torch.nn.Dropout()))
            opt = torch.optim.SGD(model.parameters(), 1e-4)
            loader = run.loader(texts, 3, shuffle=True, collate_fn=collate)
            run.resume(folder / loop, state := {"model": model, "data": loader, "step": 0})
            list(run.loader(texts, 4, collate_fn=collate)), torch.rand(())
            batches = {
                "steps": (x for _, x in loader.steps(6)),
                "epochs": (x for _ in loader.epochs(2) for x in loader),
                "split": (run.split(lambda: collate(texts[:5])) for _ in range(state["step"], 6)),
            }
            for x in batches[loop]:
                opt.zero_grad()
                model(x + torch.randn_like(x) * random.random()).square().mean().backward()
                opt.step()
                state["step"] += 1
                if state["step"] == stop:
                    run.save(folder / loop, state)
                    break
            found += weights(model)
    return found


@pytest.mark.parametrize(("exact", "ranks"), [(True, (1, 2, 3)), (False, (2, 2, 2))])
def test_training_goes_on_exactly_on_several_ranks(tmp_path, exact, ranks):
    def on(n, *runs):
        def each():
            return [trained(tmp_path / name, stop, exact) for name, stop in runs]

        return each() if n == 1 else om.launch(each, n)[0]

    if ranks[0] == ranks[1]:
        whole, _ = on(ranks[0], ("whole", None), ("stopped", 4))
    else:
        (whole,), _ = on(ranks[0], ("whole", None)), on(ranks[1], ("stopped", 4))
    (resumed,) = on(ranks[2], ("stopped", None))
    assert distance(resumed, whole) < 1e-12


def test_resume_by_state_needs_a_stream_that_has_one():
    with om.Run(device="cpu") as run:
        assert "lacks them" in error_of(lambda: list(run.loader(Uneven(), resume="state")))
        assert "has indices" in error_of(lambda: run.loader(range(3), resume="state"))
        assert "not 'fast'" in error_of(lambda: run.loader(Uneven(), resume="fast"))
        assert "must be a string" in error_of(lambda: run.loader(range(3), name=1))
