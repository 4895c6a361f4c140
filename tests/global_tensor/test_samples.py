"""torch's own samples of its functions, on global tensors in random layouts.

`python tests/global_tensor/test_samples.py RANKS SAMPLES [NAME ...]` takes ranks such as `[[3,1],[0,2]]`.
"""

import itertools
import json
import random
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import onemesh as om
from onemesh.global_tensor import meshes
from onemesh.tensor.sharded import map_tensors, tensors_in

sys.path.insert(0, str(Path(__file__).parents[1]))
from global_helpers import B, P, S, lay_out, me
from ranks import thorough

# Their results are not defined by their arguments' values, or they make what a global tensor cannot be.
LEFT_OUT = ("empty", "as_strided", "resize", "new_empty", "jiterator", "sparse", "to_sparse", "addbmm")
# A term's rounding shows in these, or they make local tensors of their own.
LEFT_OUT += ("bfloat16", "half", "chalf", "polygamma", "special.polygamma", "masked.", "eq")
LEFT_OUT += ("tensor_split",)  # C++ reads the memory of its indices


class Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        return op(*args, **kwargs or {})


def samples_of(op, most, chance):
    dtype = next(one for one in (torch.float64, torch.int64, torch.bool, None) if one in {*op.dtypes, None})
    trains = op.supports_autograd and dtype == torch.float64
    samples = itertools.islice(
        op.sample_inputs("cpu", dtype, requires_grad=trains) if dtype else (), 20 * most
    )
    usable = [
        one
        for one in (((sample.input, *sample.args), sample.kwargs) for sample in samples)
        if all(x.layout == torch.strided and x.numel() < 20_000 for x in tensors_in(one))
        and any(x.ndim for x in tensors_in(one))
    ]
    return chance.sample(usable, min(most, len(usable)))


def outcome(function, arguments, place, weigh=lambda weights, x: weights):
    """The results, the arguments afterwards, and their gradients."""
    leaves = [place(x) for x in tensors_in(arguments)]
    copies = iter([x.clone() for x in leaves])
    args, kwargs = map_tensors(lambda _: next(copies), arguments)
    results = list(tensors_in(function(*args, **kwargs)))
    if trained := [x for x in results if x.requires_grad and x.is_floating_point()]:
        weights = [weigh(torch.arange(x.numel()).cos().view(x.shape).to(x.dtype), x) for x in trained]
        sum((x * weight).sin().sum() for x, weight in zip(trained, weights, strict=True)).backward()
    return [*results, *tensors_in((args, kwargs)), *(x.grad for x in leaves if x.grad is not None)]


def some_sbp(x, placement, chance):
    choices = [B, *[P] * (x.dtype == torch.float64), *map(S, range(x.ndim)), *[S(0)] * bool(x.ndim)]
    return [chance.choice(choices) for _ in placement.shape]


def compare(function, arguments, expected, placement, sbps):
    def place(x):
        sbp = next(each)
        laid = om.tensor(x, placement=placement, sbp=sbp) if x.isinf().any() else lay_out(x, placement, sbp)
        return laid.requires_grad_(x.requires_grad)

    def weigh(weights, x):
        """So that a gradient arrives in another layout than its result has."""
        return om.tensor(weights, placement=placement, sbp=some_sbp(x, placement, chance))

    each, chance = iter(sbps), random.Random(str(sbps))
    found = outcome(function, arguments, place, weigh)
    wholes = [om.to_local(x.detach().to_global(sbp=[B] * len(x.sbp)) if is_global(x) else x) for x in found]
    if me() in placement:
        torch.testing.assert_close(wholes, expected, rtol=1e-6, atol=1e-6, equal_nan=True)


def is_global(x):
    return isinstance(x, om.global_tensor.GlobalTensor)


def sweep(ranks, most, names=(), layouts=3):
    # Importing them changes torch's flags, so only the ranks do.
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    common_utils.extract_test_fn = lambda: None  # it would read the stack's sources for each function
    faults, placement = [], om.placement("cpu", ranks)
    for op in op_db:
        if op.name.startswith(LEFT_OUT) or (names and op.name not in names):
            continue
        chance = random.Random(op.full_name)
        common_utils.set_rng_seed(0)
        functions = filter(None, (op.op, op.inplace_variant))
        for arguments, function in itertools.product(samples_of(op, most, chance), functions):
            try:
                with Draws() as draws:
                    expected = outcome(
                        function, arguments, lambda x: x.detach().requires_grad_(x.requires_grad)
                    )
            except Exception:  # such as a write that would broadcast
                continue
            if draws.seen:
                break
            for _ in range(layouts):
                sbps, fault = [some_sbp(x, placement, chance) for x in tensors_in(arguments)], None
                try:
                    compare(function, arguments, expected, placement, sbps)
                except Exception:
                    shapes = [list(x.shape) for x in tensors_in(arguments)]
                    fault = f"{op.full_name} {function.__name__} {shapes} {sbps}\n{traceback.format_exc(-3)}"
                    print(fault)  # at once, since a rank that fails alone ends the job
                faults += [one for one in meshes.job().exchange(fault, "test") if one][:1]
    return faults


@thorough
@pytest.mark.timeout(900)
@pytest.mark.parametrize("ranks", [[2, 0, 1], [[3, 1], [0, 2]]], ids=["3 ranks", "2 by 2"])
def test_every_function_gives_the_whole_computation_and_its_gradients(ranks):
    assert om.launch(sweep, torch.tensor(ranks).numel(), ranks, 1, timeout=120)[0] == []


if __name__ == "__main__":
    grid = json.loads(sys.argv[1])
    found = om.launch(
        sweep, int(torch.tensor(grid).max()) + 1, grid, int(sys.argv[2]), sys.argv[3:], timeout=60
    )[0]
    print(f"{len(found)} faults")
    sys.exit(bool(found))
