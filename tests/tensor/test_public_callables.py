"""No public function or method of torch takes a shard for the whole: each gives one device's result."""

import collections
import itertools
import re
import types
import warnings

import shards
import torch
import torch.nn.functional as F

import onemesh as om
from onemesh.tensor.sharded import map_tensors, tensors_in

SPACES = torch, torch.Tensor, F, torch.linalg, torch.fft, torch.special, torch.nn.init, torch.nn.utils.rnn
# These switch torch's state, or give something that no value of a tensor decides.
OTHERS = re.compile(
    r"_.*|set_.+|.*empty.*|.*seed|use_.*|init_.*|prepare_.*|autocast_.*|compile|save|load|fork|wait|import_ir.*|"
    r".*data_ptr|.*storage.*|as_strided.*|resize.*|new|share_memory_|pin_memory|typename|hash_tensor|"
    r"(has|handle)_torch_function.*|is_set_to|backward|register_.*|dim_order|.*_lowrank|lobpcg|sym_.*|"
    r"fbgemm.*|(mkldnn|miopen|cudnn)_.*|.*quantize.*|to_mkldnn|.*(copy|grad)_?hook|from_(file|dlpack)|"
    r"invert_permutation"
)


def arguments():
    x, y = (torch.arange(start, start + 15.0).view(5, 3).sin().abs() for start in (1, 20))
    square, index = x @ x.T + torch.eye(5), torch.tensor([3, 0, 4, 1, 1])
    yield from [(x,), (square,), (x[:, 0],), (index,), (x > 0.5,), (x.view(5, 1, 3),), ([x, y],)]
    yield from [
        (x, y),
        (square, x),
        (x, 0),
        (x, 2),
        (x, [3, 5]),
        (index, index),
        (x, x > 0.5),
        (x, index % 3),
    ]
    yield from [(x, y, y), (x, 0, 1), (x, 0, index), (x, 0, index, y), (x > 0.5, x, y)]


def callables():
    for space in SPACES:
        for name in dir(space):
            member = None if OTHERS.fullmatch(name) else getattr(space, name, None)
            if isinstance(member, types.GetSetDescriptorType):
                yield f"Tensor.{name}", lambda x, name=name: getattr(x, name)
            elif callable(member) and not isinstance(member, type):
                yield f"{space.__name__}.{name}", member
    yield from ((kind.__name__, kind) for kind in (torch.Tensor, torch.DoubleTensor, torch.nn.Parameter))


def outcome(function, given, place):
    given, state = map_tensors(lambda x: place(x.clone()), given), torch.get_rng_state()
    try:
        result = function(*given)
    finally:
        torch.set_rng_state(state)
    if any(x.layout != torch.strided or x.is_nested for x in tensors_in(result)):
        return map_tensors(lambda x: None if x.is_nested else x.to_dense(), result), given
    simple = isinstance(result, torch.Tensor | int | float | complex | list | tuple)
    return result if simple else None, given


def sweep():
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    faults, tried = {}, collections.Counter()
    with om.Run(device="cpu") as run:
        samples = list(arguments())
        run.split(torch.zeros(1009))
        for (name, function), given in itertools.product(callables(), samples):
            if tried[name] == 3:
                continue
            try:
                expected = outcome(function, given, lambda x: x)
            except Exception:
                continue
            tried[name] += 1
            try:
                shards.assert_same(outcome(function, given, shards.cut), expected, 1e-7)
            except Exception as error:
                faults[name] = f"{[getattr(x, 'shape', x) for x in given]} {error!r:.200}"
    return faults, len(tried)


def test_no_public_callable_returns_a_shard_as_if_it_were_whole():
    for faults, tried in om.launch(sweep, 2, timeout=120):
        assert faults == {}
        assert tried > 1000
