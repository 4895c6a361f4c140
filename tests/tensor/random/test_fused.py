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
from onemesh.step.rows import attention, fused
from onemesh.step.rows.noise import Piece, Rows
from ranks import distance, warnings_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import onemesh as om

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
        mock.patch.object(fused, "_kernel", side_effect=OSError("no cc")),
    ):
        said = warnings_of(lambda: [fused.works(device) for _ in range(2)], UserWarning)
    assert ["OSError: no cc" in text for text in said] == [True]
    assert not fused.works(device)


def test_a_draw_survives_the_table():
    piece, shape = Piece(7, (0, 0, 3), Rows(1, 2**40, 2, 3)), (2, 6, 5)
    for inner in None, -1:
        decoded = fused.decode(fused.encode(piece, 3, inner), shape)
        assert torch.equal(decoded.bits(shape, "cpu"), piece.bits(shape, "cpu"))


def offsets_for_attention():
    """With stand-ins for the fused kernels: the seed and the offset of each call, and the warnings."""
    starts = []

    def drawing_from(device, seed, offset):
        starts.append((seed, offset))
        return torch.no_grad()

    def step():
        x = run.split(torch.ones(5, 2, 3, 4))
        for width in 3, 3 + run.rank:
            backend = attention.FLASH if width == 3 else attention.EFFICIENT
            with mock.patch.object(attention, "choose", lambda *_, backend=backend: backend):
                F.scaled_dot_product_attention(*[x.repeat(1, 2, 1, 1)] * 3, dropout_p=0.5)
        run.backward(model(x).mean())

    fakes = {
        "drawing_from": drawing_from,
        "proves_itself": lambda *_: True,
        "sdpa_kernel": lambda _: torch.no_grad(),
    }
    with om.Run() as run, mock.patch.multiple(attention, **fakes):
        model = run.model(nn.Linear(4, 1))
        return starts, warnings_of(step)


def test_fused_attention_starts_at_each_ranks_first_row_and_other_kernels_on_other_ranks_are_noticed():
    with om.testing.virtual_gpus(2):
        (first, said), (second, also_said) = om.launch(offsets_for_attention, 2)
    assert [offset for _, offset in (first[0], second[0])] == [0, 3 * 4 * 32]
    assert first[0][0] == second[0][0] != first[1][0]
    assert ["whole_batch=True" in text for text in said + also_said] == [True]


def with_a_kernel_of_its_own():
    masks = []

    def steps():
        for x in run.loader(torch.ones(8, 64), 4):
            x.neg()
            generator = torch.cuda.default_generators[x.device.index]
            with mock.patch.object(run._following, "_thread", None):  # as an extension draws, unseen
                masks.append(torch.rand(64, device=x.device, generator=generator).tolist())
            x.neg()

    with om.Run() as run:
        return warnings_of(steps), masks, torch.rand(3, device=run.device).tolist()


def test_a_kernel_that_draws_from_the_gpus_generator_is_noticed_and_ranks_then_differ():
    with om.testing.virtual_gpus(2):
        (said, masks, after), (also_said, other_masks, other_after) = om.launch(with_a_kernel_of_its_own, 2)
    assert ["GPU's generator" in text for text in said + also_said] == [True]
    assert masks[1] != other_masks[1]
    assert after == other_after


def attended(backend, microbatch):
    with om.Run(device="cuda") as run, warnings.catch_warnings(), sdpa_kernel(backend):
        warnings.simplefilter("error", om.ExactnessWarning)
        found = []
        for x in run.microbatches(run.split(torch.randn(5, 4, 200, 64).bfloat16()), microbatch):
            out = F.scaled_dot_product_attention(*[x.requires_grad_()] * 3, dropout_p=0.5, is_causal=True)
            found.append(torch.cat([out, *torch.autograd.grad(out.sum(), x)], 1).detach().cpu())
        return torch.cat(found)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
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
