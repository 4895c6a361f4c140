"""The model of CUDA's caching allocator. The cases run on the real one too, where there is a GPU."""

import json
import os
import random
import subprocess
import sys

import pytest

from onemesh.errors import InvalidArgumentError
from onemesh.tools.fit import gpus
from onemesh.tools.fit.allocator import Allocator
from onemesh.tools.fit.gpus import GIB, MIB

# A size allocates, "-N" frees the Nth allocation, and a pair is a size and a stream. Then come the bytes
# that are allocated and reserved at the end, and reserved with expandable segments.
CASES = {
    "a small tensor": ([1], 512, 2 * MIB, 2 * MIB),
    "small and large apart": ([MIB, MIB + 1], 2 * MIB + 512, 22 * MIB, 22 * MIB),
    "one segment for several": ([6 * MIB] * 3, 18 * MIB, 20 * MIB, 20 * MIB),
    "a segment of its own": ([30 * MIB], 30 * MIB, 30 * MIB, 40 * MIB),
    "neighbours join": ([6 * MIB, 6 * MIB, "-0", "-1", 18 * MIB], 18 * MIB, 20 * MIB, 20 * MIB),
    "growing tensors": ([40 * MIB, "-0", 60 * MIB, "-1", 80 * MIB], 80 * MIB, 180 * MIB, 80 * MIB),
    "streams share nothing": ([40 * MIB, "-0", (40 * MIB, 1)], 40 * MIB, 80 * MIB, 80 * MIB),
    "an emptied cache": ([40 * MIB, 40 * MIB, "-0", "empty"], 40 * MIB, 40 * MIB, 40 * MIB),
}
REAL = """
import json, sys, torch
streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
for calls in json.loads(sys.argv[1]):
    held = []
    torch.cuda.empty_cache()
    for call in calls:
        if call == "empty":
            torch.cuda.empty_cache()
        elif isinstance(call, str):
            held[int(call[1:])] = None
        else:
            size, stream = call if isinstance(call, list) else (call, 0)
            with torch.cuda.stream(streams[stream]):
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    print(torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
"""


def play(calls, allocator):
    held = []
    for call in calls:
        if call == "empty":
            allocator.empty_cache()
        elif isinstance(call, str):
            allocator.free(held[int(call[1:])])
        else:
            held.append(allocator.allocate(*call if isinstance(call, tuple) else (call,)))
    return allocator


@pytest.mark.parametrize("name", CASES)
def test_what_is_allocated_and_reserved(name):
    calls, allocated, reserved, expanded = CASES[name]
    usual, expandable = (play(calls, Allocator(GIB, expands)) for expands in (False, True))
    assert (usual.allocated, usual.reserved, expandable.reserved) == (allocated, reserved, expanded)


@pytest.mark.gpu
@pytest.mark.parametrize("expands", [False, True])
def test_the_real_allocator_does_the_same(expands):
    command = [sys.executable, "-c", REAL, json.dumps([calls for calls, *_ in CASES.values()])]
    env = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expands}"}
    lines = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.splitlines()
    models = (play(calls, Allocator(GIB, expands)) for calls, *_ in CASES.values())
    assert lines == [f"{model.allocated} {model.reserved}" for model in models]


def test_a_remainder_too_small_to_split_counts_as_allocated():
    assert play([11 * MIB + 512], Allocator(GIB)).allocated == 12 * MIB


def test_the_cache_is_given_back_before_memory_runs_out():
    allocator = play([40 * MIB, "-0", 80 * MIB], Allocator(100 * MIB))
    assert (allocator.retries, allocator.failures, allocator.reserved) == (1, 0, 80 * MIB)


def test_gaps_make_a_failure_unless_segments_expand():
    calls = [80 * MIB, "-0", 20 * MIB, 70 * MIB]
    assert [play(calls, Allocator(100 * MIB, expands)).failures for expands in (False, True)] == [1, 0]


@pytest.mark.parametrize("expands", [False, True])
def test_blocks_never_overlap_and_all_comes_back(expands):
    rng, allocator, held = random.Random(0), Allocator(400 * MIB, expands), []
    for _ in range(3000):
        if held and rng.random() < 0.48:
            allocator.free(held.pop(rng.randrange(len(held))))
        else:
            size = int(2 ** rng.uniform(5, 26))
            held.append(allocator.allocate(size, rng.randrange(2)))
            new = held[-1]
            assert new.mapped and new.size >= size
            near = (old for old in held[:-1] if old.pool is new.pool)
            assert all(old.start >= new.start + new.size or new.start >= old.start + old.size for old in near)
        assert allocator.allocated == sum(block.size for block in held) <= allocator.reserved
    for block in held:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.retries and (allocator.allocated, allocator.reserved) == (0, 0)


def test_gpus_by_name_and_by_size():
    assert {gpus.named(text).name for text in ("h100", "H100", "NVIDIA H100 80GB HBM3")} == {"h100"}
    assert gpus.named("NVIDIA A100-SXM4-40GB").name == "a100-40gb"
    assert gpus.named("NVIDIA GeForce RTX 4090") == gpus.named("4090")
    assert [gpus.named(text).capacity for text in ("24GiB", "24 gb", "1.5GiB", "512MiB")] == [
        24 * GIB,
        24 * GIB,
        1.5 * GIB,
        GIB // 2,
    ]
    for text in ("h1000", "24", "0GiB", "-1GiB", ""):
        with pytest.raises(InvalidArgumentError, match="a size such as 24GiB"):
            gpus.named(text)
