"""The loader gives the same global batches on any number of ranks."""

import itertools
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from ranks import Cases, error_of
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import onemesh as om

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
cases, inexact, alike = Cases(), Cases(exact=False), []
NUMBERS = list(range(11))


def compared(case):
    """A case whose result must not depend on the rank count."""
    alike.append(case)
    return cases(case)


def epoch(run, loader):
    return [run.gather(batch).tolist() for batch in loader]


class Augmented(data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])


class Lines(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        assert worker is None or isinstance(worker.dataset, Lines)
        return iter(NUMBERS[worker.id :: worker.num_workers] if worker else NUMBERS)


@cases
@inexact
def unshuffled_batches_are_those_of_a_dataloader(run):
    options = [
        {"batch_size": 5},
        {"batch_size": 4, "drop_last": True},
        {"batch_sampler": [[3, 1], [7], [2, 2, 9]]},
    ]
    for option, dataset in itertools.product(options, [NUMBERS, data.Subset(torch.arange(20), NUMBERS)]):
        expected = [batch.tolist() for batch in data.DataLoader(dataset, **option)]
        for loader in (run.loader(dataset, **option), run.loader(data.DataLoader(dataset, **option))):
            assert (epoch(run, loader), len(loader)) == (expected, len(expected))


@compared
def each_epoch_is_shuffled_anew(run):
    loader = run.loader(data.DataLoader(NUMBERS, 4, shuffle=True))
    first, second = epoch(run, loader), epoch(run, loader)
    assert first != second
    assert sorted(itertools.chain(*first)) == sorted(itertools.chain(*second)) == NUMBERS
    assert epoch(run, run.loader(NUMBERS, 4, shuffle=True)) not in (first, second)
    return first, second


@compared
def a_random_sampler_describes_global_batches_and_resumes(run):
    def make(seed):
        generator = seed and torch.Generator().manual_seed(seed)
        return run.loader(NUMBERS, 4, sampler=data.WeightedRandomSampler(NUMBERS, 9, generator=generator))

    results = []
    for seed in (None, 3):
        loader, later = make(seed), make(seed)
        first = epoch(run, loader)
        later.load_state_dict(loader.state_dict())
        assert first != epoch(run, loader) == epoch(run, later)
        results.append(first)
    return results


@compared
def augmentation_is_seeded_per_sample_and_epoch(run):
    before = torch.get_rng_state()
    plain, subset = run.loader(Augmented(), 3), run.loader(data.Subset(Augmented(), range(7)), 3)
    workers = run.loader(Augmented(), 3, num_workers=2, persistent_workers=True)
    for loader in (subset, workers):
        loader.load_state_dict(plain.state_dict())
    epochs = [epoch(run, plain), epoch(run, plain)]
    assert [epoch(run, workers), epoch(run, workers)] == epochs
    assert epoch(run, subset) == epochs[0]
    draws = [value for batches in epochs for batch in batches for row in batch for value in row[1:]]
    assert len(set(draws)) == 42
    assert torch.equal(before, torch.get_rng_state())
    return epochs


SHARED = np.random.default_rng(7)


class Holds(data.Dataset):
    def __init__(self, draw):
        self.draw, self.transforms = draw, [{"noise": random.Random(0)}]
        self.rng, self.twin, self.generator = np.random.default_rng(), random.Random(0), torch.Generator()
        self.old = np.random.RandomState(np.random.PCG64(0))

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor(float(self.draw(self, index)), dtype=torch.float64)


def seed_by_worker(worker):
    for dataset in data.get_worker_info().dataset.datasets:
        dataset.rng = np.random.default_rng(worker)


def made_late(self, index):
    return vars(self).setdefault("late", np.random.RandomState(0)).rand() if index > 9 else random.random()


def seeds_itself(self, index):
    self.own = random.Random(index)
    return self.own.random()


@compared
def own_generators_are_seeded_per_sample_whatever_the_workers(run):
    def mixed(self, _):
        return self.old.rand() + SHARED.random() + torch.rand((), generator=self.generator)

    before = SHARED.bit_generator.state
    draws = [lambda self, _: self.rng.normal(), lambda self, _: self.transforms[0]["noise"].random()]
    plain, workers = (
        run.loader(data.ConcatDataset(map(Holds, [*draws, made_late, mixed])), 4, **options)
        for options in ({}, {"num_workers": 2, "worker_init_fn": seed_by_worker})
    )
    workers.load_state_dict(plain.state_dict())
    first = epoch(run, plain)
    assert epoch(run, workers) == first
    results = [list(itertools.chain(*first, *epoch(run, plain)))]
    many = data.ConcatDataset([data.Subset(Holds(draws[0]), [0]) for _ in range(70)])
    results.append(epoch(run, run.loader(many, 70))[0])
    assert all(len(set(found)) == len(found) for found in results)
    assert SHARED.bit_generator.state == before
    twins = Holds(lambda self, _: self.twin.random() - self.transforms[0]["noise"].random())
    assert epoch(run, run.loader(twins, 12)) == [[0] * 12]
    assert epoch(run, run.loader(Holds(seeds_itself), 12)) == [[random.Random(n).random() for n in range(12)]]
    return results


@compared
def a_collate_functions_own_generator_is_seeded_per_batch(run):
    class Scales:
        def __call__(self, rows):
            return torch.ones(len(rows)) * vars(self).setdefault("late", random.Random(0)).random()

    results = []
    for source, workers in [(NUMBERS, 2), (Lines(), 2), (om.Lanes(lambda *_: NUMBERS, 1), 0)]:
        loader = run.loader(source, 3, collate_fn=Scales(), num_workers=workers)
        results.append(batches := epoch(run, loader))
        assert len(set(itertools.chain(*batches))) == len(batches)
    return results


@cases
def the_position_survives_in_mid_epoch_and_on_the_last_batch(run):
    loader = run.loader(NUMBERS, 4, shuffle=True)
    seen = [(e, run.gather(x).tolist(), loader.state_dict()) for e in loader.epochs(2) for x in loader]
    for done, (_, _, state) in enumerate(seen, 1):
        later, epochs, rest = run.loader(NUMBERS, 4, shuffle=True), [], []
        later.load_state_dict(state)
        for number in later.epochs(2):
            epochs.append(number)
            rest += [(number, batch) for batch in epoch(run, later)]
        assert rest == [(number, batch) for number, batch, _ in seen[done:]]
        assert epochs == ([0, 1] if done <= 3 else [1])
    assert "batch_size was 4 and is 5" in error_of(lambda: run.loader(NUMBERS, 5).load_state_dict(seen[0][2]))


@cases
def leaving_a_loop_ends_the_epoch_and_leaving_steps_does_not(run):
    loader = run.loader(NUMBERS, 5)
    for _ in loader:
        break
    assert (loader.state_dict()["epoch"], run.batch) == (1, None)
    assert next(loader.steps(9))[0] == 0  # since that loop did not train
    found = [(step, run.gather(x).tolist()) for step, x in loader.steps(4)]
    assert found == [(1, NUMBERS[5:10]), (2, [10]), (3, NUMBERS[:5])]


@cases
@inexact
def a_second_pass_over_a_loader_moves_nothing(run):
    loader, seen = run.loader(NUMBERS, 6), []
    for number in loader.epochs(2):
        for x in loader:
            outer, position = run.batch, loader.state_dict()
            assert len(epoch(run, loader)) == 2
            assert (run.batch, loader.state_dict()) == (outer, position)
            seen.append((number, run.sum(len(x))))
        assert len(epoch(run, loader)) == 2
    assert seen == [(0, 6), (0, 5), (1, 6), (1, 5)]


@cases
@inexact
def a_look_under_alone_moves_nothing(run):
    loader = run.loader(NUMBERS, 5)
    with run.alone():
        assert next(iter(loader)).tolist() == NUMBERS[:5]
    assert loader.state_dict()["step"] == 0


@cases
def samples_that_are_none_do_not_count_as_rows(run):
    def collate(samples):
        return torch.tensor([sample for sample in samples if sample is not None])

    for options in ({}, {"whole_batch": True}, {"collate_fn": om.local_map(collate)}):
        loader = run.loader([None, *NUMBERS], 6, **{"collate_fn": collate} | options)
        assert [(run.batch.rows, x.tolist()) for x in loader] == [(5, NUMBERS[:5]), (6, NUMBERS[5:])]


@cases
@inexact
def a_detection_batch_goes_into_microbatches(run):
    samples = [(torch.ones(3, 2, 2), {"boxes": torch.full((2, 4), n)}) for n in NUMBERS]
    found = []
    for batch in run.loader(samples, 7, collate_fn=lambda rows: tuple(map(list, zip(*rows, strict=True)))):
        parts = list(run.microbatches(batch, 2)) if run.batch.rows != 3 or found else [batch]
        assert all(image.shape == (3, 2, 2) for images, _ in parts for image in images)
        found += run.gather([target["boxes"][0, 0].item() for _, targets in parts for target in targets])
    assert found == NUMBERS


@cases
def a_finished_split_is_not_current_after_a_later_loop(run):
    model = run.model(torch.nn.Linear(1, 1))
    for x in run.microbatches(run.split(torch.ones(2, 1)), 1):
        run.backward(model(x).mean())
    assert run.batch.global_rows == 2
    run.backward(model(run.split(torch.ones(2, 1))).mean())
    epoch(run, run.loader(NUMBERS, 6))
    assert run.batch is None


@cases
@inexact
def workers_take_a_collate_function_that_cannot_be_pickled(run):
    loader = run.loader(NUMBERS, 6, collate_fn=lambda rows: -torch.tensor(rows), num_workers=1, timeout=60)
    assert epoch(run, loader) == [[-n for n in NUMBERS[:6]], [-n for n in NUMBERS[6:]]]


@cases
@inexact
def streams_lose_and_repeat_no_row(run):
    expected = [NUMBERS[:5], NUMBERS[5:10], [10]]
    for stream in (Lines(), (n for n in NUMBERS), lambda: iter(NUMBERS)):
        assert epoch(run, run.loader(stream, 5)) == expected
    assert epoch(run, run.loader(lambda: map(torch.tensor, expected), None)) == expected
    with_workers = [batch.tolist() for batch in data.DataLoader(Lines(), 4, num_workers=2)]
    assert epoch(run, run.loader(Lines(), 4, num_workers=2)) == with_workers


@compared
def a_shuffling_stream_resumes_at_its_position(run):
    def shuffled():
        yield from random.sample(NUMBERS, len(NUMBERS))

    loader, later = run.loader(shuffled, 4), run.loader(shuffled, 4)
    first = [run.gather(x).tolist() for _, x in loader.steps(4)]
    later.load_state_dict(loader.state_dict())
    rest = [[run.gather(x).tolist() for _, x in one.steps(7)] for one in (loader, later)]
    assert rest[0] == rest[1]
    assert sorted(itertools.chain(first[3], *rest[0][:2])) == NUMBERS
    return first, rest


@cases
def a_generator_goes_on_where_steps_was_left(run):
    loader = run.loader(iter(NUMBERS), 4)
    found = [run.gather(x).tolist() for n in (1, 3) for _, x in loader.steps(n)]
    assert found == [NUMBERS[:4], NUMBERS[4:8], NUMBERS[8:]]
    assert "pass the function that makes it" in error_of(lambda: list(loader.steps(4)))


@cases
def bad_input_gets_one_clear_error(run):
    spread = data.DistributedSampler(NUMBERS, 2, 0)
    refused = {
        "the data set is empty": lambda: run.loader([]),
        "epoch 0 of its data is empty": lambda: list(run.loader(iter([]))),
        "11 samples give none": lambda: run.loader(NUMBERS, 12, drop_last=True),
        "got a DistributedSampler": lambda: run.loader(data.DataLoader(NUMBERS, sampler=spread)),
        "drop the sampler": lambda: run.loader(NUMBERS, batch_sampler=data.BatchSampler(spread, 2, False)),
        "positive integer, not 0": lambda: run.loader(NUMBERS, 0),
        "no argument 'workers'": lambda: run.loader(NUMBERS, workers=2),
        "a stream has no indices": lambda: run.loader(Lines(), shuffle=True),
        "not a float": lambda: run.loader(0.5),
        "the batch is empty": lambda: run.split(torch.ones(0, 3)),
    }
    if run.world_size > 1:
        refused |= {
            "length is 11 on rank 0; 10 on rank 1": lambda: run.loader(NUMBERS[run.rank :]),
            "data set's checksum": lambda: run.loader(data.TensorDataset(torch.arange(9) + run.rank)),
            "must not divide itself by rank": lambda: list(run.loader(iter(NUMBERS[run.rank :: 2]), 2)),
            "same global batch": lambda: run.split(torch.full((6,), run.rank)),
        }
    for words, action in refused.items():
        assert words in error_of(action)


@inexact
def without_exactness_each_rank_gets_its_own_plain_rows_or_a_filler(run):
    def pad(rows):
        return pad_sequence([torch.full((row + 1,), row) for row in rows], batch_first=True)

    expected = [[[0, 1], [2, 3], [4]], [[5, 6], [7, 8], [9]], [[10], [], []]]
    sources = [NUMBERS, data.Subset(torch.arange(11), NUMBERS), Lines()]
    for source, whole_batch in itertools.product(sources, (False, True)):
        loader = run.loader(source, 5, collate_fn=pad, whole_batch=whole_batch)
        for x, shares in zip(loader, expected, strict=True):
            mine = shares[run.rank] or [10]
            width = max(max(shares)) + 1 if whole_batch else mine[-1] + 1
            assert (type(x), x[:, 0].tolist(), x.shape[1]) == (torch.Tensor, mine, width)
            assert (run.batch.rows, run.batch.start) == (len(shares[run.rank]), mine[0] % 5)
        loader = run.loader(source, 5, microbatch=1, whole_batch=whole_batch)
        found = [[x.item() for x in parts] for parts in loader]
        assert found == [shares[run.rank] or [10] for shares in expected]
    lanes = om.Lanes(lambda lane, _: NUMBERS[lane : 2 + 2 * lane], 3)
    assert epoch(run, run.loader(lanes, 3)) == [[0, 1, 2], [1, 2, 3], [3, 4], [5]]


@inexact.each()
def test_without_exactness(case):
    assert inexact.results(case, 3) == [None] * 3


@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_on_ranks(case, n):
    assert cases.results(case, n) == (cases.results(case, 1) if case in alike else [None]) * n


def test_loops_that_are_open_at_exit_end_quietly():
    script = """
import torch, onemesh as om
run = om.Run(device="cpu")
data = run.loader(torch.ones(8, 2), 2)
om.kept = [iter(data), data.steps(9), data.epochs(9)]
for loop in om.kept:
    next(loop)
torch.kept = om.kept
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
