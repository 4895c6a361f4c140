"""torch rebuilds parts of itself at their first use after a fork, without a lock.

Two threads collide there about once in a hundred tries, so these tests read torch's own flags instead.
"""

import ctypes
import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import onemesh as om


@functools.cache
def flag(library, name):
    path = (Path(torch.__file__).parent / "lib" / library).resolve()
    if not shutil.which("nm"):
        pytest.skip("needs nm")
    symbols = subprocess.run(["nm", "--no-sort", path], capture_output=True, text=True).stdout
    if not (lines := [line for line in symbols.splitlines() if name in line]):
        pytest.skip(f"this build of torch does not list {name}")
    start = re.search(rf"(?m)^(\w+)-.* {re.escape(str(path))}$", Path("/proc/self/maps").read_text())[1]
    return ctypes.c_bool.from_address(int(start, 16) + int(lines[0].split()[0], 16))


def holds_after_a_bare_fork(condition):
    if (pid := os.fork()) == 0:
        code = 1
        try:
            code = 0 if condition() else 1
        finally:
            os._exit(code)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("library", "name"),
    [("libtorch_python.so", "_reinitialize_engine"), ("libtorch_cpu.so", "leak_corrupted_threadpool")],
)
def test_a_rank_starts_with_nothing_left_to_rebuild(library, name):
    torch.set_num_threads(torch.get_num_threads())  # makes the thread pool
    pending = flag(library, name)
    assert holds_after_a_bare_fork(lambda: pending.value)
    assert om.launch(lambda: pending.value, 2) == [False, False]


def test_data_parallel_starts_its_threads_with_the_engine_rebuilt():
    pending = flag("libtorch_python.so", "_reinitialize_engine")

    class Probe(torch.nn.Module):
        def forward(self, x):
            return pending.value

    def replicas_find_it_rebuilt():
        with om.testing.virtual_gpus(2):
            return pending.value and om.DataParallel(Probe())(torch.ones(2)).tolist() == [False, False]

    assert holds_after_a_bare_fork(replicas_find_it_rebuilt)
