"""What the tests of global tensors share."""

import functools
import itertools
import traceback

import torch

import onemesh as om

B, P, S = om.sbp.broadcast, om.sbp.partial_sum, om.sbp.split
me = om.global_tensor.rank


def grids(size):
    """Placements' ranks in a job of `size`: whole, partial, disjoint, out of order, and 2-D."""
    return {
        1: [[0], [[0]]],
        2: [[0, 1], [1, 0], [0], [1], [[0], [1]]],
        3: [[0, 1, 2], [2, 0, 1], [0, 1], [1, 2], [2], [[0, 1, 2]]],
        4: [[0, 1, 2, 3], [[0, 1], [2, 3]], [[3, 1], [0, 2]], [0, 1], [2, 3], [1, 2, 3]],
    }[size]


def all_sbps(placement, ndim):
    return list(itertools.product([B, P, *map(S, range(ndim))], repeat=len(placement.shape)))


def lay_out(whole, placement, sbp):
    """`whole` as a global leaf. The terms of a partial sum are all different, and none is zero."""
    sbp = list(sbp) if isinstance(sbp, tuple | list) else [sbp]
    x = om.tensor(whole, placement=placement, sbp=sbp)
    rank = me()
    if whole.is_floating_point() and rank in placement:
        for entry, index, count in zip(sbp, placement.coordinates[rank], placement.shape, strict=True):
            if entry is P:
                x.to_local().add_(0.5 * (1 - count) if index == 0 else 0.5)
    return x.requires_grad_(whole.requires_grad)


def assert_value(x, expected, tolerance=1e-10):
    """Compare on every member, so that copies which differ are found too."""
    assert (x.shape, x.dtype) == (expected.shape, expected.dtype)
    whole = x.detach().full_tensor()
    if me() in x.placement and not (whole.dtype == expected.dtype and torch.equal(whole, expected)):
        torch.testing.assert_close(whole, expected.detach(), rtol=tolerance, atol=tolerance, equal_nan=True)


def one_world(size, cases):
    """Run all cases in one job, at the first call. The result takes a case's name and fails as it did.

    A case must fail on all ranks or after its last exchange; otherwise the job ends, and all cases fail.
    """

    def rank():
        failures = {}
        for name, case in cases.items():
            torch.manual_seed(0)
            try:
                case()
            except Exception:
                failures[name] = traceback.format_exc()
        return failures

    @functools.cache
    def results():
        try:
            return om.launch(rank, size)
        except om.Error as error:
            return [dict.fromkeys(cases, str(error))]

    def check(name):
        for number, failures in enumerate(results()):
            assert name not in failures, f"rank {number}: {failures[name]}"

    return check


def collect():
    """A dict of cases by name, and the decorator that fills it."""
    cases = {}
    return cases, lambda function: cases.setdefault(function.__name__, function)
