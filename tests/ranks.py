"""Run cases on real ranks, and on plain PyTorch to compare with."""

import contextlib
import functools
import itertools
import os
import traceback
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import onemesh as om
from onemesh._util import pytree

# Without it the sweeps are shorter, so that the whole suite fits its time.
THOROUGH = bool(os.environ.get("THOROUGH"))
thorough = pytest.mark.skipif(not THOROUGH, reason="set THOROUGH=1")


def some(names, *always):
    """Parameters for a test, of which the others run only with THOROUGH=1."""
    assert set(always) <= set(names)
    return [name if name in always else pytest.param(name, marks=thorough) for name in names]


class PlainLoader(DataLoader):
    def epochs(self, n):
        return range(n)

    def steps(self, n):
        return zip(range(n), itertools.chain.from_iterable(itertools.repeat(self)), strict=False)


class Plain:
    """What each member of Run means on one device, in plain PyTorch."""

    rank, world_size, is_main, batch, device = 0, 1, True, None, torch.device("cpu")

    def __init__(self):
        torch.manual_seed(0)

    def model(self, module, **options):
        return module

    def loader(self, dataset, batch_size=1, whole_batch=False, **options):
        return PlainLoader(dataset, batch_size, generator=torch.Generator(), **options)

    def split(self, batch):
        return batch() if callable(batch) else batch

    def microbatches(self, batch, size):
        return [batch]

    def backward(self, loss, weight=None, **options):
        loss.backward(**options)
        return loss.detach()

    def mean(self, x, weight=None):
        return x

    sum = gather = mean

    def using(self, batch=None):
        return contextlib.nullcontext()

    alone = rows = using


@contextlib.contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class Failed(str):
    """The traceback of a case that raised."""


def _each(cases, options):
    results = []
    for case in cases:
        with float64(), om.Run(device="cpu", **options) as run, warnings.catch_warnings():
            warnings.simplefilter("error", om.ExactnessWarning)
            warnings.simplefilter("error", om.SpeedWarning)
            try:
                results.append(case(run))
            except (om.Error, AssertionError):  # if all ranks raised it, they can go on to the next case
                results.append(Failed(traceback.format_exc()))
    return results


@functools.cache
def _world(cases, n, options):
    try:
        # A stall then fails with the ranks' stacks, before pytest's timeout ends it without them.
        each = functools.partial(_each, cases, dict(options))
        by_rank = [each()] if n == 1 else om.launch(each, n, timeout=120)
    except Exception:
        by_rank = [[Failed(traceback.format_exc())] * len(cases)]
    return dict(zip(cases, zip(*by_rank, strict=True), strict=True))


class Cases:
    """Functions of `run` that share one world per rank count, since ranks are costly to start."""

    def __init__(self, **options):
        self.all, self._options = [], tuple(options.items())

    def __call__(self, case):
        self.all.append(case)
        return case

    def results(self, case, n):
        results = _world(tuple(self.all), n, self._options)[case]
        for result in results:
            if isinstance(result, Failed):
                pytest.fail(result, pytrace=False)
        return list(results)

    def each(self):
        return pytest.mark.parametrize("case", self.all, ids=lambda case: case.__name__)


def on_ranks(n, case, **options):
    """One case in a world of its own, in float32."""

    def main():
        with om.Run(**{"device": "cpu", **options}) as run:
            return case(run)

    return [main()] if n == 1 else om.launch(main, n)


@functools.cache
def plain(case):
    with float64():
        return case(Plain())


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def weights(*models):
    return [whole(tensor) for model in models for tensor in model.state_dict().values()]


def distance(found, expected):
    """The relative distance between two nests of tensors, as one vector each."""
    found, expected = (
        torch.cat([t.double().flatten() for t in pytree.tensors(x)]) for x in (found, expected)
    )
    return ((found - expected).norm() / expected.norm()).item()


def error_of(action):
    """The text of the om.Error that `action` raises, after its class name."""
    with pytest.raises(om.Error) as caught:
        action()
    return f"{type(caught.value).__name__}: {caught.value}"


def warnings_of(action, category=om.ExactnessWarning):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(one.message) for one in caught if one.category is category]
