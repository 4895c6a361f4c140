"""Random programs of views, writes and sums, on global tensors in random layouts."""

import random
import warnings

import pytest
import torch
from global_helpers import all_sbps, assert_value, lay_out
from ranks import THOROUGH, thorough

import onemesh as om

PROGRAMS = 400 if THOROUGH else 12


def some_step(x, chance):
    """The source of a line on `x`, which has dims. `y` is another tensor of its shape."""
    dim, other = chance.randrange(x.ndim), chance.randrange(x.ndim)
    at, size = chance.randrange(x.shape[dim]), x.shape[dim]
    return chance.choice(
        [
            *(f"x.narrow({dim}, {at}, {size - at})", f"x.narrow({dim}, 0, {at + 1})", "x[::2]"),
            *(f"x.select({dim}, {at})", f"x.transpose({dim}, {other})", f"x.unsqueeze({dim})", "x.squeeze()"),
            *("x.reshape(-1)", f"x.chunk(2, {dim})[-1]", f"x.unbind({dim})[{at}]", "x.flatten(-2 % x.ndim)"),
            *("x.add_(y)", "x.mul_(y)", "x.mul_(2)", "x.add_(1)", "x.tanh_()", "x.copy_(y)", "x.zero_()"),
            *("x.masked_fill_(y > 0.1, 2)", "x.__setitem__(y > 0.1, 3) or x", "x.sub_(y[:1])"),
            *("x + y", "x * y", "x / 3", f"x.sum({dim})", f"x.mean({dim}, True)", f"x.softmax({dim})"),
            *(
                f"torch.cat([x, y], {dim})",
                f"x.flip({dim})",
                f"x.cumsum({dim})",
                "x @ y.transpose(-1, -2 % x.ndim)",
            ),
        ]
    )


def run(lines, leaves):
    made, each = [], iter(leaves)
    made.append(next(each).clone())
    for source, line in lines:
        made.append(eval(line, {"torch": torch, "x": made[source], "y": next(each)}))
    sum(x.sin().sum() for x in made).backward()
    return made + [leaf.grad for leaf in leaves if leaf.grad is not None]


def programs(ranks, count):
    warnings.simplefilter("ignore", om.global_tensor.GatherWarning)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    placement, compared = om.placement("cpu", ranks), 0
    for seed in range(count):
        chance, lines = random.Random(seed), []
        leaves = [torch.randn([chance.choice([1, 2, 3, 5, 12]) for _ in range(chance.randint(2, 3))])]
        leaves[0].requires_grad_()
        for _ in range(8):
            made = run(lines, leaves)[: len(lines) + 1]
            source = chance.choice([at for at, x in enumerate(made) if x.ndim])
            step, y = (source, some_step(made[source], chance)), torch.randn(made[source].shape)
            try:
                run([*lines, step], [*leaves, y.requires_grad_()])
            except RuntimeError:  # such as a write to what backward needs
                continue
            lines, leaves = [*lines, step], [*leaves, y]
        expected = run(lines, [leaf.detach().requires_grad_() for leaf in leaves])
        sbps = [chance.choice(all_sbps(placement, leaf.ndim)) for leaf in leaves]
        try:
            found = run(
                lines, [lay_out(leaf, placement, sbp) for leaf, sbp in zip(leaves, sbps, strict=True)]
            )
            for got, want in zip(found, expected, strict=True):
                assert_value(got, want, 1e-7)
        except Exception as error:
            raise AssertionError(f"{seed}: {list(leaves[0].shape)} {lines} {sbps}") from error
        compared += len(lines)
    return compared


@pytest.mark.timeout(900)
@pytest.mark.parametrize("ranks", [[[3, 1], [0, 2]], pytest.param([2, 0, 1], marks=thorough)], ids=str)
def test_values_and_gradients_match_one_device(ranks):
    assert om.launch(programs, torch.tensor(ranks).numel(), ranks, PROGRAMS)[0] > 5 * PROGRAMS
