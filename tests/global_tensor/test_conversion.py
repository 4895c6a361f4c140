import random

import pytest
import torch
from global_helpers import B, P, S, all_sbps, assert_value, grids, lay_out, me
from ranks import THOROUGH, thorough

import onemesh as om
from onemesh.global_tensor import network


def _check_conversions(whole, source, placement, sbps):
    x, weights = lay_out(whole, *source).requires_grad_(), torch.randn_like(whole)
    laid_weights = lay_out(weights, placement, [B] * len(placement.shape))
    for sbp in sbps:
        x.grad, y = None, om.to_global(x, placement, sbp)
        assert (y.placement, y.sbp) == (placement, sbp)
        assert_value(y, whole)
        (y.square() * laid_weights).sum().backward()
        assert_value(x.grad, 2 * whole * weights)
        assert x.grad.sbp == tuple(B if entry is P else entry for entry in source[1])


def _random_layout(rng, placements, ndim):
    placement = rng.choice(placements)
    return placement, rng.choice(all_sbps(placement, ndim))


def _random_pieces(rng, whole, placement, sbp):
    """Cut `whole` at random places. Copies after the first hold other data, which must lose."""
    pieces = [whole]
    for entry, count in zip(sbp, placement.shape, strict=True):
        if entry is B:
            pieces = [piece + (99 if index else 0) for piece in pieces for index in range(count)]
        elif entry is P:
            pieces = [piece / count + index - (count - 1) / 2 for piece in pieces for index in range(count)]
        else:
            cuts = [
                sorted(rng.randint(0, piece.shape[entry.dim]) for _ in range(count - 1)) for piece in pieces
            ]
            pieces = [
                part
                for piece, at in zip(pieces, cuts, strict=True)
                for part in piece.tensor_split(at, entry.dim)
            ]
    return dict(zip(placement.members, pieces, strict=True))


def _check_pieces(rng, whole, placement, sbp):
    state = rng.getstate()
    piece = _random_pieces(rng, whole, placement, sbp).get(me(), torch.ones(7)).clone().requires_grad_()
    before = piece.detach().clone()
    x = om.to_global(piece, placement, sbp)
    assert_value(x, whole)
    assert torch.equal(piece, before)
    weights = torch.randn_like(whole)
    (x * lay_out(weights, placement, [B] * len(sbp))).sum().backward()
    rng.setstate(state)
    copies = _random_pieces(rng, weights, placement, [B if entry is P else entry for entry in sbp])
    expected = (copies[me()] + 49.5) % 99 - 49.5 if me() in placement else torch.zeros(7)
    torch.testing.assert_close(piece.grad, expected)


def _random_cases(size, count):
    rng = random.Random(size)
    torch.manual_seed(size)
    placements = [om.placement("cpu", ranks) for ranks in grids(size)]
    for _ in range(count):
        shape = [rng.choice([0, 1, 1, 2, 3, 4, 5, 7, 8]) for _ in range(rng.randint(0, 3))]
        whole = torch.randn(shape, dtype=torch.float64)
        source, target = (_random_layout(rng, placements, len(shape)) for _ in range(2))
        try:
            _check_conversions(whole, source, target[0], [target[1]])
            _check_pieces(rng, whole, *source)
        except AssertionError as error:
            raise AssertionError(f"{shape}, from {source} to {target}") from error
    return count


@pytest.mark.parametrize("size", [1, 2, 3, 4] if THOROUGH else [1, 3])
def test_any_shape_and_pair_of_layouts_keeps_value_and_gradient(size):
    assert om.launch(_random_cases, size, size, 80) == [80] * size


def _every_pair(shape, direct_ranks):
    network._DIRECT_RANKS = direct_ranks
    torch.manual_seed(0)
    whole, count = torch.randn(shape, dtype=torch.float64), 0
    for ranks in ([0, 1, 2, 3], [[0, 1], [2, 3]]):
        placement = om.placement("cpu", ranks)
        for source in (sbps := all_sbps(placement, 2)):
            _check_conversions(whole, (placement, source), placement, sbps)
            count += len(sbps)
    return count


@pytest.mark.parametrize(
    ("shape", "direct_ranks"),
    [pytest.param((5, 3), 8, marks=thorough), ((4, 8), 1)],
    ids=["by sends", "by the collectives that GPUs use"],
)
def test_every_pair_of_sbps_on_a_line_and_on_a_grid(shape, direct_ranks):
    assert om.launch(_every_pair, 4, shape, direct_ranks) == [16 + 256] * 4


def _details():
    torch.manual_seed(0)
    placement, rank = om.placement("cpu"), me()
    x = om.arange(5, placement=placement, sbp=S(0))
    assert om.to_local(x).tolist() == [[0, 1], [2, 3], [4], []][rank]
    assert isinstance(x, torch.distributed.tensor.DTensor) and x.placements == (
        torch.distributed.tensor.Shard(0),
    )
    assert (
        om.to_global(x, sbp=S(0)) is x and om.to_consistent(x, placement) is x and x.to_global(sbp=S(-1)) is x
    )
    assert x.tolist() == x.numpy().tolist() == [0, 1, 2, 3, 4]
    assert x.redistribute(placements=[torch.distributed.tensor.Replicate()]).sbp == (B,)

    for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.complex64):
        whole = torch.randint(2, (5, 3)).to(dtype)
        moved = lay_out(whole, placement, S(0))
        for sbp in (S(1), P, S(0), B):
            moved = om.to_global(moved, sbp=sbp)
        assert torch.equal(om.to_local(moved), whole)

    with om.global_tensor.traffic() as transfers:
        om.to_global(om.to_global(om.ones(8, 4, placement=placement, sbp=B), sbp=S(1)), sbp=P)
        assert transfers == []
        om.to_global(om.ones(8, 4, placement=placement, sbp=S(0)), sbp=S(1))
    assert transfers == [("to_global", 3 * 2 * 4)]  # only what the rank does not keep

    w = om.ones(2, placement=placement, sbp=B, requires_grad=True)
    (om.to_local(w, grad_sbp=P) * rank).sum().backward()
    assert (w.grad.sbp, w.grad.tolist()) == ((B,), [6, 6])

    # Autograd passes one tensor to both pieces as their gradient.
    a, b = (om.ones(8, placement=placement, sbp=S(0), requires_grad=True) for _ in range(2))
    ((om.to_local(a) + om.to_local(b)) * torch.ones(2)).sum().backward()
    a.grad.mul_(2)
    assert b.grad.tolist() == [1] * 8

    # Only rank 1's piece wants a gradient, and the other ranks must still take part in backward.
    piece = torch.ones(rank, requires_grad=rank == 1)
    om.to_global(om.to_global(piece, placement, S(0)), sbp=B).square().sum().backward()
    assert piece.grad.tolist() == [2] if rank == 1 else piece.grad is None

    whole = torch.randn(5, dtype=torch.float64, requires_grad=True)
    x = lay_out(whole, placement, S(0))
    (slope,) = torch.autograd.grad(
        x.to_global(om.placement("cpu", [2, 3]), B).pow(3).sum(), x, create_graph=True
    )
    slope.square().sum().backward()
    assert_value(x.grad, 36 * whole**3)

    large = lay_out(torch.ones(1 << 18), placement, P)  # goes by all-reduce
    assert om.to_global(large, sbp=B).to_local().unique().tolist() == [1]


def test_pieces_dtypes_traffic_and_second_derivatives():
    om.launch(_details, 4)
