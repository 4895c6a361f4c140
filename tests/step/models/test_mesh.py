"""Unchanged models on each mesh, against one rank."""

import functools
import os

import pytest
import torch
import torch.nn.functional as F
import transformer_zoo
from click.testing import CliRunner
from ranks import distance, error_of, float64, on_ranks, warnings_of, weights
from torch import nn
from transformer_zoo import TOLERANCES, Handwritten, gpt2, llama

import onemesh as om
from onemesh.cli import run as run_command
from onemesh.job.comm import mesh_shape
from onemesh.step.models import find_blocks, tensor_plan

# benchmarks/meshes.py runs every model on every mesh.
WORLDS = {
    2: {"tensor=2": (llama, Handwritten)},
    4: {"shard=2,tensor=2": tuple(TOLERANCES), "replicate=2,shard=2": (llama, Handwritten)},
    8: {"replicate=2,shard=2,tensor=2": (Handwritten,)},
}


def _train(meshes):
    results = {}
    for mesh, makes in meshes.items():
        for make in makes:
            with float64(), om.Run(device="cpu", mesh=mesh) as run:
                results[mesh, make] = transformer_zoo.trained(run, make)
    return results


@functools.cache
def world(ranks):
    return om.launch(_train, ranks, WORLDS[ranks], timeout=120)


@functools.cache
def one_rank(make):
    return _train({None: (make,)})[None, make]


@pytest.mark.parametrize(
    ("ranks", "mesh", "make"),
    [(ranks, mesh, make) for ranks, meshes in WORLDS.items() for mesh in meshes for make in meshes[mesh]],
)
def test_training_and_generating_match_one_rank(ranks, mesh, make):
    for results in world(ranks):
        for found, expected in zip(results[mesh, make], one_rank(make), strict=True):
            assert distance(found, expected) < TOLERANCES[make]


def _stages(folder, meshes):
    """Two steps on each mesh, each time from the last checkpoint."""
    for number, mesh in enumerate(meshes):
        with float64(), om.Run(device="cpu", mesh=mesh) as run:
            model, norm = run.model(Handwritten(), shard=True), run.model(nn.BatchNorm1d(7))
            opt = torch.optim.AdamW([*model.parameters(), *norm.parameters()], 0.01, eps=1e-3)
            ema, data = om.EMA(model, 0.5), run.loader(torch.randint(22, (11, 7)), 5, shuffle=True)
            state = {"model": model, "norm": norm, "opt": opt, "ema": ema, "data": data}
            run.resume(folder, state)
            for _, ids in data.steps(2 * number + 2):
                opt.zero_grad()
                F.cross_entropy(norm(model(ids)).mT, ids).backward()
                opt.step()
                ema.update()
            run.save(folder, state)
            counts = (
                run.sum(torch.tensor(len(run.split(torch.ones(5))))),
                run.gather(run.split(torch.arange(5))),
            )
            with ema.applied():
                found = weights(model)
                run.save_weights(model, folder / "average.safetensors")
            found += weights(model, norm)
            run.load_weights(model, folder / "average.safetensors")
            found += weights(model)
            shape = run.mesh and dict(zip(run.mesh.mesh_dim_names, run.mesh.shape, strict=True))
    return [found, counts], shape


def test_a_run_goes_on_from_one_mesh_on_another(tmp_path):
    meshes = ["tensor=2", "shard=1,tensor=4", "shard=2"]
    expected, shape = _stages(tmp_path / "one", meshes)
    assert shape is None
    for found, shape in om.launch(_stages, 4, tmp_path / "many", meshes, timeout=120):
        assert distance(found, expected) < 1e-9
        assert shape == {"replicate": 2, "shard": 2, "tensor": 1}


@pytest.mark.parametrize(
    ("mesh", "shape"),
    [
        (None, (1, 8, 1, 1)),
        ("tensor=2", (1, 4, 1, 2)),
        ("context=4", (1, 2, 4, 1)),
        (" shard = 2, ", (4, 2, 1, 1)),
        ({"replicate": 2, "tensor": 2}, (2, 2, 1, 2)),
        ("shard=1,replicate=8", (8, 1, 1, 1)),
    ],
)
def test_ranks_that_are_left_over_go_to_the_first_unnamed_axis(mesh, shape):
    assert mesh_shape.fill(mesh_shape.parse(mesh), 8) == shape


@pytest.mark.parametrize(
    ("mesh", "words"),
    [
        ("tensor=3", "needs a multiple of 3 ranks, but the job has 4"),
        ("replicate=1,shard=2", "needs 2 ranks, but the job has 4"),
        ("pipeline=2", "not 'pipeline'"),
        ("shard=2,shard=2", "twice"),
        ("tensor=0", "axis tensor"),
        ("tensor", "axis tensor"),
    ],
)
def test_a_bad_mesh_is_refused_before_any_rank_starts(mesh, words):
    result = CliRunner().invoke(run_command.command, ["-n", "4", "--mesh", mesh, __file__])
    assert words in str(result.exception)


def test_mistakes_on_several_ranks_are_named():
    def main():
        rank = int(os.environ["RANK"])
        said = [error_of(lambda: om.Run(device="cpu", mesh={"tensor": 1 + rank}))]
        os.environ["ONEMESH_MESH"] = "tensor=2"
        run = om.Run(device="cpu", mesh="shard=2")
        model = run.model(nn.Linear(2, 2))
        said += warnings_of(lambda: model(torch.ones(2)).sum().backward(), om.SpeedWarning)
        model = run.model(Handwritten(), shard=True)
        assert "their inputs differ" in error_of(lambda: model(torch.full((1, 3), rank)))
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        for split in (
            lambda model: fully_shard(model, mesh=run.mesh["tensor"]),
            lambda model: parallelize_module(model, run.mesh["tensor"], ColwiseParallel()),
            lambda model: om.to_global(model, om.placement("cpu"), om.sbp.split(0)),
        ):
            assert "weight is already split" in error_of(
                lambda split=split: run.model(split(nn.Linear(2, 2)))
            )
        return said

    said = "\n".join(line for lines in om.launch(main, 2) for line in lines)
    assert "shard=2,tensor=1 on rank 0; replicate=1,shard=1,tensor=2 on rank 1" in said
    assert said.count("no model is split along it") == 1


def test_a_rank_that_gathers_alone_is_named():
    def case(run):
        model = run.model(nn.Linear(4, 4), shard=True)
        if run.is_main:
            model.weight.full_tensor()
        run.barrier()

    with pytest.raises(om.Error, match="reading all of a sharded tensor"):
        on_ranks(2, case)


@pytest.mark.parametrize(
    ("plan", "words"),
    [({"*.up": "columns"}, "matches no linear layer"), ({"*.out": "colwise"}, "'rows'"), (["out"], "a dict")],
)
def test_a_bad_plan_is_refused_on_one_rank_too(plan, words):
    with om.Run(device="cpu") as run:
        assert words in error_of(lambda: run.model(Handwritten(), tensor_plan=plan))


def plan_of(model, given=None, ranks=2):
    return str(tensor_plan.make(model, find_blocks.find(model, True), given, ranks))


def test_the_plan_tells_what_is_split():
    assert plan_of(gpt2()).startswith(
        "splits by columns transformer.h.*.attn.c_attn, transformer.h.*.mlp.c_fc, lm_head; "
        "by rows transformer.h.*.attn.c_proj, transformer.h.*.mlp.c_proj. Not split: "
    )
    assert plan_of(Handwritten(), {"mlp.0": "columns", "*.mlp.3": "rows"}).startswith(
        "splits by columns layers.*.mlp.0; by rows layers.*.mlp.3. Not split: "
    )
    assert plan_of(Handwritten(), {"out": "columns", "layers.0.out": "rows"}).startswith(
        "splits by columns layers.1.out; by rows layers.0.out. "
    )


def test_heads_that_do_not_divide_leave_the_layer_whole():
    split, whole = plan_of(llama(num_key_value_heads=1)).split("Not split")
    assert "mlp" in split and "self_attn" not in split
    assert "self_attn.{q_proj,k_proj,v_proj,o_proj} (2 does not divide its 1 head)" in whole
    assert "layers.*.{qkv,out} (8 does not divide its 4 heads)" in plan_of(Handwritten(), ranks=8)
