"""torch's own samples of its functions, run with each dim of each tensor sharded.

`python tests/tensor/test_rules.py RANKS SAMPLES [NAME ...]` runs more of them than the tests do.
"""

import itertools
import random
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch

import onemesh as om
from onemesh.tensor.sharded import tensors_in

sys.path.insert(0, str(Path(__file__).parents[1]))
import shards
from ranks import THOROUGH

# Their results are not defined by their arguments' values, or they read memory through strides.
UNDEFINED = ("empty", "as_strided", "resize", "svd_lowrank", "pca_lowrank", "new_empty")

# Each of these has a rule, and so must give a sharded result for some sample. The names are those of `op_db`.
SHARDED = """
    add cat cumsum einsum index_select linalg.inv linalg.solve_triangular matmul nn.functional.conv2d
    nn.functional.layer_norm outer softmax transpose where
"""


def variants(op):
    yield op.op
    if op.inplace_variant is not None:
        yield op.inplace_variant


def cuts(arguments, ranks, chance):
    """Each dim of each tensor alone, and then with those of the same size in the others."""
    tensors = list(tensors_in(arguments))
    for number, x in enumerate(tensors[:4]):
        for dim, size in enumerate(x.shape):
            owners = shards.some_owners(size, ranks, chance)
            found = {number: (dim, owners)}
            for other, y in enumerate(tensors):
                if other != number and y.ndim and chance.random() < 0.5:
                    at = chance.randrange(y.ndim)
                    at = y.shape.index(size) if size in y.shape and chance.random() < 0.7 else at
                    alike = y.shape[at] == size and chance.random() < 0.7
                    found[other] = at, owners if alike else shards.some_owners(y.shape[at], ranks, chance)
            yield found


def samples_of(op, most, chance):
    supported = op.supported_dtypes("cpu")
    dtypes = [
        dtype for dtype in (torch.float64, torch.int64, torch.bool, torch.complex128) if dtype in supported
    ]
    for dtype in dtypes[:1] + dtypes[1:2] * (most > 4):
        trains = op.supports_autograd and dtype == torch.float64
        samples = [
            ((sample.input, *sample.args), sample.kwargs)
            for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=trains), 25 * most)
        ]
        usable = [
            one
            for one in samples
            if all(x.layout == torch.strided and x.numel() < 20_000 for x in tensors_in(one))
            and any(x.ndim for x in tensors_in(one))
        ]
        yield from chance.sample(usable, min(most, len(usable)))


def sweep(run, most, names=(), report=lambda line: None, every=1):
    """The faults, and the names of the functions that gave a sharded result."""
    # Importing them changes torch's flags, so only the ranks do.
    from torch.testing._internal import common_utils
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo import utils

    warnings.simplefilter("ignore")
    # Their wrappers would seed torch again, and so end the batch's keyed draws.
    common_utils.set_rng_seed = utils.set_rng_seed = lambda seed: None
    common_utils.extract_test_fn = lambda: None  # it would read the stack's sources for each function
    faults, ruled = [], set()
    for number, op in enumerate(op_db):
        if (
            op.name.startswith(UNDEFINED)
            or op.name.startswith("jiterator")
            or (names and op.name not in names)
            or (number % every and op.name not in SHARDED.split())
        ):
            continue
        chance = random.Random(op.full_name)
        report(op.full_name)
        with run.using(None):
            torch.manual_seed(0)
            samples = list(samples_of(op, most, chance))
        run.split(torch.zeros(1009))
        for arguments, function in itertools.product(samples, variants(op)):
            try:
                expected = shards.outcome(function, arguments, lambda number, x: x)
            except Exception:  # such as a write that would broadcast
                continue
            for placements in cuts(arguments, run.world_size, chance):
                fault = None
                try:
                    ruled |= {op.name} if shards.compare(function, arguments, expected, placements) else set()
                except Exception:
                    shown = [list(x.shape) for x in tensors_in(arguments)]
                    fault = f"{op.full_name} {function.__name__} {shown} {placements} {arguments[1].keys()}\n"
                    fault += traceback.format_exc(-4)
                    report(fault)
                with run.using(None):
                    found = [one for one in run.gather([fault]) if one]
                if found:
                    faults.append(found[0])
                    break
            else:
                continue
            break
    return faults, ruled


def main(most, names, every=1):
    torch.set_default_dtype(torch.float64)
    with om.Run(device="cpu") as run:
        return sweep(run, most, names, every=every)


@pytest.mark.timeout(900)
def test_every_function_gives_the_whole_computation_and_its_gradients():
    every = 1 if THOROUGH else 3
    faults, ruled = om.launch(main, 2, 1, (), every, timeout=120)[0]
    assert faults == []
    assert len(ruled) > 300 / every and set(SHARDED.split()) - ruled == set()


if __name__ == "__main__":
    faults, ruled = om.launch(main, int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])[0]
    print(*faults, f"{len(ruled)} functions gave sharded results; {len(faults)} faults", sep="\n")
    if gathered := set(sys.argv[3:]) - ruled:
        print("these were always gathered, or are not in op_db:", *sorted(gathered))
    sys.exit(bool(faults or gathered))
