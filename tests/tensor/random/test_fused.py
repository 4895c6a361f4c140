"""The kernels that only a GPU runs: Triton's for draws, and torch's fused attention."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from ranks import distance, warnings_of
from torch import nn
from torch.nn.attention import sdpa_kernel

import onemesh as om
from onemesh.tensor.random import attention, fused

# `make test` puts Triton here. Beside torch, it would slow the start of every test's ranks.
TRITON = Path(__file__).parents[3] / "build/triton"


def with_triton(*arguments, **variables):
    env = {**os.environ, **variables}
    env["PYTHONPATH"] = os.pathsep.join([*sys.path, str(TRITON)])
    if subprocess.run([sys.executable, "-c", "import triton"], env=env, capture_output=True).returncode:
        pytest.skip("needs Triton")
    subprocess.run(
        [sys.executable, Path(__file__).with_name("triton_cases.py"), *arguments], env=env, check=True
    )


def test_the_interpreted_kernel_gives_the_cpus_bits():
    with_triton("compare", "cpu", TRITON_INTERPRET="1")


def test_the_kernel_compiles_for_ampere_and_hopper(tmp_path):
    with_triton("compile", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.gpu
def test_the_kernel_gives_the_cpus_bits_on_a_gpu():
    with_triton("compare", "cuda:0")


def test_a_kernel_that_fails_its_proof_is_not_used_and_says_so_once():
    device = torch.device("meta")
    with (
        mock.patch("importlib.util.find_spec"),
        mock.patch.object(fused, "_kernels", side_effect=OSError("no cc")),
    ):
        said = warnings_of(lambda: [fused.works(device) for _ in range(2)], UserWarning)
    assert ["OSError: no cc" in text for text in said] == [True]
    assert not fused.works(device)


def offsets_for_attention(by_row=attention.by_row):  # virtual GPUs replace it
    """With stand-ins for the fused kernels: the seed and the offset of each call."""
    starts = []

    def drawing_from(device, seed, offset):
        starts.append((seed, offset))
        return torch.no_grad()

    fakes = {
        "by_row": by_row,
        "drawing_from": drawing_from,
        "proves_itself": lambda *_: True,
        "sdpa_kernel": lambda _: torch.no_grad(),
    }
    with om.Run() as run, mock.patch.multiple(attention, **fakes):
        x = run.split(torch.ones(5, 4, 3, 4))
        for backend in attention.FLASH, attention.CUDNN:
            with mock.patch.object(attention, "choose", lambda *_, backend=backend: backend):
                F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        with mock.patch.object(attention, "choose", lambda *_: attention.FLASH):
            F.scaled_dot_product_attention(*[torch.cat([x, x])] * 3, dropout_p=0.5)
        return starts


def test_fused_attention_starts_at_each_ranks_first_row():
    with om.testing.virtual_gpus(2):
        first, second = om.launch(offsets_for_attention, 2)
    assert [offset for _, offset in first] == [0, 0, 36, 72, 0, 5 * 128]
    assert [offset for _, offset in second] == [3 * 4 * 32, 108, 144, 3 * 128, 8 * 128]
    assert first[0][0] == second[0][0] != first[1][0]


def test_no_call_of_the_efficient_kernel_counts_past_32_bits():
    x, calls = torch.empty(5, 12, 8192, 64, device="meta"), []

    def call(query, key, value, mask):
        calls[-1] += len(query), len(mask)
        return query

    with mock.patch.object(
        attention, "drawing_from", lambda *start: calls.append(start[2:]) or torch.no_grad()
    ):
        assert attention.by_row(call, attention.EFFICIENT, (x, x, x, x[..., :1]), 0, 7).shape == x.shape
    assert calls == [(row * 12 * 8192**2, rows, rows) for row, rows in ((7, 2), (9, 2), (11, 1))]


def test_a_scripts_own_cuda_graph_gets_torchs_numbers():
    with om.Run(device="cpu") as run:
        x, position = run.split(torch.ones(64)), torch.initial_seed()
        with mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
        ):
            assert F.dropout(x).min() == 0
        assert torch.initial_seed() == position


def attended(backend, microbatch):
    with om.Run(device="cuda") as run, warnings.catch_warnings(), sdpa_kernel(backend):
        warnings.simplefilter("error", om.SpeedWarning)
        found = []
        for x in run.microbatches(run.split(torch.randn(5, 4, 200, 64).bfloat16()), microbatch):
            out = F.scaled_dot_product_attention(*[x.requires_grad_()] * 3, dropout_p=0.5, is_causal=True)
            found.append(torch.cat([out, *torch.autograd.grad(out.sum(), x)], 1).detach().cpu())
        return run.gather(torch.cat(found))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [attention.FLASH, attention.EFFICIENT], ids=str)
def test_fused_attention_gives_a_row_the_same_mask_in_any_part(backend):
    ((whole, in_parts),) = om.launch(lambda: [attended(backend, size) for size in (5, 2)], 1)
    assert distance(in_parts, whole) < 1e-2


def under_cuda_graphs():
    with om.Run(device="cuda") as run:
        model = run.model(nn.Sequential(nn.Linear(64, 64), nn.Dropout()))
        compiled, masks = torch.compile(model, mode="reduce-overhead", fullgraph=True), []
        for x in run.loader(torch.ones(28, 64), 4):
            model.zero_grad()
            masks.append(str(((out := compiled(x)) == 0).tolist()))
            run.backward(out.mean())
        return masks


@pytest.mark.gpu
def test_cuda_graphs_draw_new_numbers_at_each_step():
    assert len(set(om.launch(under_cuda_graphs, 1)[0])) == 7
