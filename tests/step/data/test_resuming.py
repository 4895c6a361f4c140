"""Whatever lines a resumed script repeats, it goes on with the numbers and rows of an unbroken run."""

import contextlib
import itertools
import math
import random
import runpy
import sys
from collections.abc import Generator

import numpy as np
import pytest
import torch
from ranks import warnings_of
from torch.utils import data

import onemesh as om

pytestmark = pytest.mark.filterwarnings("error::onemesh.ExactnessWarning")
ROWS = torch.arange(8.0)[:, None]


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


class Noisy(data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + random.random()


class StoppedError(Exception):
    pass


class Script:
    """Three epochs of two steps, with evaluation. A test overrides what it is about."""

    def held_out(self):
        return self.run.loader(ROWS, 4)

    def look(self, x):
        return x + torch.randn_like(x)

    def before(self):
        self.held = self.state["held"] = self.held_out()

    def between(self):
        pass

    def epochs(self, n):
        return self.train_data.epochs(n)

    def epoch(self):
        self.train(self.train_data)
        self.evaluate(self.held)

    def end(self):
        pass

    def train(self, loader):
        for x in loader:
            if self.repeats:
                self.seen, self.repeats = [], False
            self.seen.append([(x + torch.randn_like(x)).tolist(), draws()])
            self.run.backward(self.model(x).mean())
            self.state["step"] += loader is self.train_data or isinstance(loader, Generator)
            if self.state["step"] == self.last_step:
                self.run.save(self.folder, self.state)
                raise StoppedError

    def evaluate(self, loader):
        self.seen += [self.look(x).tolist() for x in loader]

    def __call__(self, folder, stop):
        """Run up to epoch `stop`; for a float, save and stop right after the step that gets that far."""
        self.folder, self.last_step = folder, 2 * stop if isinstance(stop, float) else None
        with om.Run(device="cpu", seed=0) as self.run, contextlib.suppress(StoppedError):
            self.model, self.seen = self.run.model(torch.nn.Linear(1, 1)), []
            self.train_data = self.run.loader(ROWS, 4, shuffle=True)
            self.state = {"data": self.train_data, "epoch": 0, "step": 0}
            self.before()
            self.run.resume(folder, self.state)
            self.repeats = self.state["step"] > 2 * self.state["epoch"]
            draws()
            self.between()
            self.seen.clear()
            for epoch in self.epochs(math.ceil(stop)):
                self.seen.append(draws())
                self.epoch()
                self.state["epoch"] = epoch + 1
                self.run.save(folder, self.state)
            if stop == 3:
                self.end()
        return self.seen


class InRange:
    def epochs(self, n):
        return range(self.state["epoch"], n)


class AllInStateInRange(InRange, Script):
    pass


class LeftOut(Script):
    def before(self):
        self.held = self.held_out()


class LeftOutNoisyWorkers(LeftOut):
    def held_out(self):
        return self.run.loader(Noisy(), 4, num_workers=1)


class LeftOutNoisyStream(LeftOut):
    def held_out(self):
        return self.run.loader(lambda: (row + random.random() for row in ROWS), 4)


class LeftOutSampler(LeftOut):
    def held_out(self):
        return self.run.loader(ROWS, 4, sampler=data.WeightedRandomSampler([1] * 8, 8))


class LeftOutOneBatch(LeftOut):
    def evaluate(self, loader):
        for x in loader:
            self.seen.append(self.look(x).tolist())
            break


class LeftOutOfOneEpoch(LeftOut):
    def epoch(self):
        self.train(self.train_data)
        if self.state["epoch"] != 1:
            self.evaluate(self.held)


class NoLoaderInState(InRange, LeftOut):
    def before(self):
        super().before()
        del self.state["data"]


class Late(Script):
    def before(self):
        pass

    def between(self):
        self.held = self.held_out()


class LateInRange(InRange, Late):
    pass


class LateAndRestored(Late):
    def before(self):
        self.state["held"] = None

    def between(self):
        super().between()
        if self.state["held"]:
            self.held.load_state_dict(self.state["held"])

    def epoch(self):
        super().epoch()
        self.state["held"] = self.held.state_dict()


class LateForTheEnd(Late):
    def epoch(self):
        self.train(self.train_data)

    def end(self):
        self.evaluate(self.held)


class UnrelatedLate(Script):
    def between(self):
        self.evaluate(self.run.loader(-ROWS, 4))

    def epoch(self):
        super().epoch()
        self.evaluate(self.held_out())


class Anew(Late):
    def between(self):
        pass

    def epoch(self):
        held = self.held_out()
        self.train(self.train_data)
        self.evaluate(held)


class AnewAfterLate(Anew):
    def between(self):
        self.held_out()


class AnewAfterAlone(Anew):
    def between(self):
        with self.run.alone():
            self.evaluate(self.held_out())


class TrainsAnewInRange(InRange, Anew):
    def epoch(self):
        self.train(self.run.loader(ROWS, 4))
        self.evaluate(self.run.loader(ROWS, 4))


class TrainsOnLate(InRange, Late):
    def epoch(self):
        self.train(self.held)


class EarlyPass(Script):
    def between(self):
        self.evaluate(self.held)


class EarlyPassInRange(InRange, EarlyPass):
    pass


class EarlyPassAlone(Script):
    def between(self):
        with self.run.alone():
            self.evaluate(self.held)


class TrainsAnewAbove(Anew):
    def epoch(self):
        extra = self.held_out()
        self.train(self.train_data)
        self.train(extra)


class AnewBelow(Anew):
    def epoch(self):
        self.train(self.train_data)
        self.evaluate(self.held_out())


class AnewBelowInRange(InRange, AnewBelow):
    pass


class PassAbove(Script):
    def epoch(self):
        self.evaluate(self.held)
        self.train(self.train_data)


class PassAboveInRange(InRange, PassAbove):
    pass


class Zipped(Script):
    def epoch(self):
        self.train(x + y for x, y in zip(self.held, self.train_data, strict=True))


class Peeks(Script):
    def between(self):
        next(iter(self.train_data), None)


class InPlace:
    def __init__(self):
        self.order = list(range(8))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class EarlyPassOfASampler(EarlyPass):
    def held_out(self):
        return self.run.loader(ROWS, 4, sampler=InPlace())


class Shuffled:
    def held_out(self):
        return self.run.loader(ROWS, 4, shuffle=True)


class AnewShuffled(Shuffled, Anew):
    pass


class LateShuffled(Shuffled, LateInRange):
    pass


class SavesAtOnce(EarlyPass):
    def between(self):
        super().between()
        self.run.save(self.folder, self.state)


ANYWHERE = [Script, AllInStateInRange, NoLoaderInState, Zipped, Peeks, SavesAtOnce, UnrelatedLate]
ANYWHERE += [LeftOut, LeftOutNoisyStream, LeftOutSampler, LeftOutOneBatch, LeftOutOfOneEpoch]
ANYWHERE += [Late, LateInRange, LateShuffled, LateForTheEnd, TrainsAnewAbove]
ANYWHERE += [Anew, AnewShuffled, AnewBelow, AnewBelowInRange, AnewAfterLate, AnewAfterAlone]
ANYWHERE += [EarlyPass, EarlyPassInRange, EarlyPassAlone, EarlyPassOfASampler, PassAbove, PassAboveInRange]
BETWEEN_EPOCHS = [LeftOutNoisyWorkers, LateAndRestored, TrainsAnewInRange, TrainsOnLate]


@pytest.mark.parametrize("script", ANYWHERE + BETWEEN_EPOCHS)
def test_a_resume_is_exact(tmp_path, script):
    whole = script()(tmp_path / "whole", 3)
    for stops in [[1, 2], *([[1.5], [0.5, 2.0]] if script in ANYWHERE else [])]:
        for stop in (*stops, 3):
            seen = script()(tmp_path / str(stops), stop)
        assert seen
        assert seen == whole[-len(seen) :], stops


HEAD = """
run = om.Run(device="cpu")
model = run.model(torch.nn.Linear(1, 1))
opt = torch.optim.SGD(model.parameters(), 0.1)
data, valid = run.loader(ROWS, 3, shuffle=True), run.loader(ROWS, 4, shuffle=True)
state = {"model": model, "data": data, "valid": valid, "step": 0, "at": 0, "round": 0}

def train(x):
    opt.zero_grad()
    run.backward(model(x + torch.randn_like(x) + sum(draws())).square().mean() / 99)
    opt.step()
    state["step"] += 1

def evaluate():
    return sum(x[0].item() * sum(draws()) for x in valid)

def batch():
    return ROWS[np.random.permutation(8)[:3]]

def save():
    run.save(folder, state)
    if state["step"] == stop:
        raise StoppedError

run.resume(folder, state)
evaluate(), run.split(batch), draws()
"""
LOOPS = {
    "split": """
for step in range(state["step"], 6):
    train(run.split(ROWS[torch.randint(8, (3,))]) + sum(draws()))
    save()
""",
    "split, in rounds": """
for state["round"] in range(state["round"], 2):
    draws()
    while state["at"] < 3:
        train(run.split(batch()))
        state["at"] += 1
        save()
    state["at"] = 0
    evaluate()
""",
    "a save above the step": """
def main():
    while state["step"] < 6:
        if state["step"]:
            evaluate(), run.split(batch)
            if state["at"] != state["step"]:
                state["at"] = state["step"]
                save()
        draws()
        train(run.split(batch))
main()
""",
    "a warm-up": """
run.backward(model(run.split(batch)).mean())
for step in range(state["step"], 6):
    train(run.split(batch))
    for folder in [folder]:
        save()
""",
    "next": """
batches = (x for _ in itertools.count() for x in data)
for step in range(state["step"], 6):
    draws()
    train(next(batches))
    save()
""",
    "a loader in the head": """
for state["round"] in range(state["round"], 2):
    for x in run.loader(-ROWS, 3, shuffle=True):
        train(x)
        save()
""",
    "two calls": """
def phase(n):
    for step in range(state["step"], n):
        train(run.split(batch))
        save()
phase(3)
evaluate()
phase(6)
""",
    "stages": """
for n in (3, 6):
    for step, x in data.steps(n):
        train(x)
        save()
    evaluate()
""",
    "stages of epochs": """
for n in (1, 2):
    for epoch in data.epochs(n):
        for x in data:
            train(x)
            save()
    evaluate()
""",
    "a save between two loops": """
for step, x in data.steps(3):
    train(x)
evaluate()
if not state["at"]:
    state["at"] = 1
    save()
for step, x in data.steps(6):
    train(x)
    save()
""",
    "an evaluation after the break": """
for step, x in data.steps(6):
    train(x)
    if step + 1 == stop:
        break
draws(), evaluate()
save()
""",
    "an evaluation after a range": """
for step in range(state["step"], stop or 6):
    train(run.split(batch))
    evaluate()
evaluate()
save()
""",
}


def result(folder, text, stop=None, source=True):
    """The weights and the next numbers at the end of a script, or None if it stops after `stop` steps."""
    (file := folder.with_suffix(".py")).write_text(text)
    names = {**globals(), "folder": folder, "stop": stop, "itertools": itertools}
    try:
        if source:
            names = runpy.run_path(str(file), names)
        else:
            exec(text, names)
        with names["run"].using(None):
            return names["model"].weight.item(), draws(), torch.cat(list(names["valid"])).tolist()
    except StoppedError:
        return None
    finally:
        om.Run(device="cpu").close()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_of_any_shape_goes_on_exactly_also_after_an_edit(tmp_path, loop):
    text, tracer = HEAD + LOOPS[loop], sys.gettrace()
    expected = result(tmp_path / "whole", text)
    for stop in (2, 3, 4):
        if loop != "a save between two loops" or stop > 2:
            assert result(tmp_path / str(stop), text, stop) is None
            assert result(tmp_path / str(stop), f"\n\n{text}") == expected, stop
    assert sys.gettrace() is tracer


@pytest.mark.parametrize(
    "loop",
    [
        "for step, x in data.steps(6):\n train(x)\n save()",
        "for epoch in data.epochs(2):\n for x, y in zip(data, valid):\n  train(x[0] + y)\n  save()",
        "next(iter(data))\nfor epoch in data.epochs(2):\n draws()\n for x in data:\n  train(x)\n  save()",
    ],
)
def test_without_the_source_the_loaders_tell_the_moment(tmp_path, loop):
    result(tmp_path / "stopped", HEAD + loop, 4, source=False)
    assert result(tmp_path / "stopped", HEAD + loop, source=False) == result(tmp_path / "whole", HEAD + loop)


def test_compiled_code_runs_in_the_repeated_lines_and_no_tracer_in_the_loop(tmp_path):
    text = f"""{HEAD}
torch.compile(lambda x: model(x).sin(), backend="eager", fullgraph=False)(ROWS)
for step in range(state["step"], 4):
    assert sys.gettrace() is tracer
    train(run.split(batch))
    save()
"""
    text = f"tracer = sys.gettrace()\n{text}"
    result(tmp_path / "stopped", text, 2)
    assert result(tmp_path / "stopped", text) == result(tmp_path / "whole", text)


def test_a_loader_that_is_not_asked_back_or_a_load_of_the_weights_begins_afresh(tmp_path):
    LeftOut()(tmp_path, 2)
    for call, epochs in [("load", [0, 0]), ("resume", [0, 2])]:
        with om.Run(device="cpu") as run:
            loaders = run.loader(ROWS, 4, shuffle=True), run.loader(ROWS, 4)
            warnings_of(lambda call=call: getattr(run, call)(tmp_path, {"epoch": 0}))
            assert [one.state_dict()["epoch"] for one in loaders] == epochs


def test_a_loader_made_after_a_finished_loop_is_exact(tmp_path):
    class Tested(AnewBelow):
        def end(self):
            self.evaluate(self.held_out())

    whole, again = (Tested()(tmp_path, 3) for _ in range(2))
    assert again == whole[-2:]


def test_a_look_at_the_data_or_a_list_of_the_epochs_costs_no_epoch():
    with om.Run(device="cpu") as run:
        loader = run.loader(ROWS, 4, shuffle=True)
        first = next(iter(loader))
        assert list(loader.epochs(2)) == list(loader.epochs(2)) == [0, 1]
        assert torch.equal(next(loader.steps(1))[1], first)
