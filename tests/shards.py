"""Run a function on sharded tensors and on whole ones, and compare values, writes and gradients."""

import contextlib
import random

import torch

from onemesh.step.current import step as steps
from onemesh.tensor import collectives, redistribute
from onemesh.tensor.owners import Owners, Placement
from onemesh.tensor.sharded import is_sharded, map_tensors, tensors_in


def some_owners(size, ranks, chance):
    """Even, uneven with empty shards, or dealt out in turns."""
    kind = chance.randrange(4)
    if kind < 2:
        return Owners.even(size, ranks)
    holders = [chance.randrange(ranks) for _ in range(size)]
    return Owners.of_each(sorted(holders) if kind == 2 else holders)


def cut(x, dim=0, owners=None, axis=None):
    axis = axis or steps.active.rows_axis
    return redistribute.shard(x, axis, Placement(dim, owners or axis.even(x.shape[dim])))


def whole(values):
    return map_tensors(redistribute.whole, values)


@contextlib.contextmanager
def calls():
    """The names of the collectives that the block makes, each with its shard's number of elements."""
    found, run = [], collectives.Collective.run

    def noted(call, x, *args):
        found.append((type(call).__name__, x.numel()))
        return run(call, x, *args)

    collectives.Collective.run = noted
    try:
        yield found
    finally:
        collectives.Collective.run = run


def assert_same(found, expected, tolerance=1e-9):
    found = whole(found)
    if isinstance(expected, tuple | list) and not isinstance(expected, torch.Size):
        assert len(found) == len(expected)
        for a, b in zip(found, expected, strict=True):
            assert_same(a, b, tolerance)
    elif isinstance(expected, torch.Tensor):
        tolerance = max(tolerance, 1e-4) if expected.element_size() < 8 else tolerance
        exact = not (expected.is_floating_point() or expected.is_complex())
        limits = {} if exact else {"rtol": tolerance, "atol": tolerance}
        torch.testing.assert_close(found.detach(), expected.detach(), equal_nan=True, **limits)
    else:
        assert found == expected or (found != found and expected != expected), (found, expected)


def outcome(function, arguments, place):
    """The results, the arguments afterwards, and the gradients of a fixed mix of the results."""
    leaves = map_tensors(lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)
    numbers = iter(range(1 << 30))
    given = map_tensors(lambda x: place(next(numbers), x.clone()), leaves)
    state = torch.get_rng_state()
    result = function(*given[0], **given[1])
    drawn = torch.initial_seed()
    torch.set_rng_state(state)
    weights, terms = random.Random(0), []
    for y in tensors_in(result):
        if y.requires_grad and y.is_floating_point() and y.layout == torch.strided:
            mix = torch.tensor([weights.uniform(0.5, 1.5) for _ in range(y.numel())], dtype=y.dtype)
            terms.append((y * mix.view(y.shape)).sum())
    trained = [x for x in tensors_in(leaves) if x.requires_grad]
    gradients = torch.autograd.grad(sum(terms), trained, materialize_grads=True) if terms else ()
    return result, list(tensors_in(given)), gradients, drawn


def compare(function, arguments, expected, placements):
    """`placements` has a dim and owners for some of the tensors in `arguments`, by their numbers."""

    def place(number, x):
        return cut(x, *placements[number]) if number in placements else x

    found = outcome(function, arguments, place)
    assert [tuple(x.shape) for x in tensors_in(found[0])] == [x.shape for x in tensors_in(expected[0])]
    assert_same(found, expected)
    return any(map(is_sharded, tensors_in(found[0])))
