"""Save on one number of ranks and in one layout, load on another."""

import os
import warnings

import pytest
import safetensors.torch
import torch
from state.checkpoint.support import Net, load, same, save, shard, train, weights, whole, world
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import onemesh as om
from onemesh.job.comm.group import Job
from onemesh.job.environment import Identity
from onemesh.state.checkpoint import Checkpoints, load_weights, save_weights, tensor_io


def _state(seed, sharded):
    model = shard(Net(seed)) if sharded else Net(seed)
    return {"model": model, "opt": torch.optim.AdamW(model.parameters(), lr=0.05), "ema": om.EMA(model, 0.5)}


def _go(state):
    for _ in range(2):
        train(state["model"], state["opt"], 1)
        state["ema"].update()
    return weights(state["model"]), {k: whole(v) for k, v in state["ema"].state_dict()["averages"].items()}


@pytest.mark.quick
def test_training_goes_on_across_rank_counts_sharded_or_not(tmp_path):
    def first():
        for sharded in (False, True):
            state = _state(0, sharded)
            _go(state)
            state["model"](torch.arange(3))  # leaves FSDP's root with gathered weights
            save(tmp_path / str(sharded), state)

    def second():
        options = (False, True) if world().size > 1 else (False,)
        return [_go(load(tmp_path / str(was), _state(1, now))) for was in (False, True) for now in options]

    reference = _state(0, False)
    _go(reference)
    expected = _go(reference)
    om.launch(first, 3)
    for result in [*second(), *om.launch(second, 2)[1], *om.launch(second, 4)[3]]:
        torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-12)


def _layouts():
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    some = DeviceMesh("cpu", [1, 3])
    return [
        None,
        *[(line, [each]) for each in (Shard(0), Shard(1), Shard(2), Replicate(), Partial(), Partial("max"))],
        *[(some, [each]) for each in (Shard(1), Replicate(), Partial())],
        (square, [Shard(0), Shard(0)]),
        (square, [Shard(2), Shard(1)]),
        (square, [Replicate(), Shard(1)]),
        (square, [Shard(0), Partial()]),
    ]


def _laid_out(value, layout):
    if layout is None:
        return value.clone()
    mesh, placements = layout
    plain = [Replicate() if each.is_partial() else each for each in placements]
    mine = distribute_tensor(value.clone(), mesh, plain, src_data_rank=None).to_local()
    for at, count, each in zip(mesh.get_coordinate() or (), mesh.shape, placements, strict=False):
        if each.is_partial():  # whole numbers, so that the sum is exact; no rank but one holds the value
            mine = mine - at if each.reduce_op == "max" else mine + count - 1 if at == 0 else -(mine**0)
    return DTensor.from_local(mine, mesh, placements, shape=value.shape, stride=value.stride())


def _holds(tensor, value):
    outside = isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None
    return outside or torch.equal(whole(tensor), value)


def test_every_layout_loads_into_every_other(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_io, "_SLAB", 20_000)
    value = torch.arange(5 * 3 * 701.0, dtype=torch.float64).view(5, 3, 701)

    def main():
        layouts, wrong = _layouts(), []
        saved = {f"t{i}": _laid_out(value + i, layout) for i, layout in enumerate(layouts)}
        save(tmp_path / "ckpt", saved)
        save_weights(world(), nn.ParameterDict(saved), tmp_path / "w.safetensors")
        for layout in layouts:
            state = load(tmp_path / "ckpt", {name: _laid_out(value * 0, layout) for name in saved})
            model = nn.ParameterDict({name: _laid_out(value * 0, layout) for name in saved})
            load_weights(world(), model, tmp_path / "w.safetensors")
            for i, name in enumerate(saved):
                if not all([_holds(state[name], value + i), _holds(model[name], value + i)]):
                    wrong.append(f"{layouts[i]} to {layout}")
        return wrong

    assert om.launch(main, 4) == [[]] * 4
    expected = {f"t{i}": value + i for i in range(14)}
    same(load(tmp_path / "ckpt", dict.fromkeys(expected)), expected)
    same(safetensors.torch.load_file(tmp_path / "w.safetensors"), expected)


def test_fsdp_over_tensor_parallelism_saves_and_loads(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Linear(3, 12)

    def main():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        saved, model = (
            fully_shard(parallelize_module(make(seed), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
            for seed in (0, 1)
        )
        save(tmp_path, {"model": saved})
        return weights(load(tmp_path, {"model": model})["model"])

    same(om.launch(main, 4)[2], weights(make(0)))
    same(weights(load(tmp_path, {"model": make(1)})["model"]), weights(make(0)))


def test_each_rank_writes_and_reads_only_its_part(tmp_path):
    def main():
        read, real = [], os.preadv

        def counting(*args):
            read.append(real(*args))
            return read[-1]

        replicated = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(6)))
        sharded = fully_shard(nn.Linear(256, 6 * 256, bias=False), mesh=init_device_mesh("cpu", (3,)))
        path = save(tmp_path / "replicated", {"model": replicated})
        save(tmp_path / "sharded", {"model": sharded})
        save_weights(world(), sharded, tmp_path / "w.safetensors")
        os.preadv = counting
        load_weights(world(), sharded, tmp_path / "w.safetensors")
        for_weights = sum(read)
        load(tmp_path / "sharded", {"model": sharded})
        written = (path / f"rank-{world().rank}.safetensors").stat().st_size
        return written, for_weights, (sum(read) - for_weights) / 2  # once to verify, once to load

    third = 2 * 256 * 256 * 4
    for amounts in om.launch(main, 3):
        assert all(third <= amount < third * 1.01 for amount in amounts)


def test_each_rank_gets_its_own_run_state_or_on_another_count_rank_0s(tmp_path):
    def resume():
        return Checkpoints().resume(world(), tmp_path, {})

    def main():
        rank = world().rank
        Checkpoints().save(world(), tmp_path, {}, {"rng": torch.full((rank + 1,), rank), "scale": 2.0**rank})
        return resume()

    own = [{"rng": torch.full((rank + 1,), rank), "scale": 2.0**rank} for rank in range(2)]
    same(om.launch(main, 2), own)
    same(om.launch(resume, 3), [own[0]] * 3)


def test_ranks_that_disagree_all_get_the_same_error_or_a_warning(tmp_path):
    def main():
        rank, said = world().rank, []
        alone = Job(Identity(), torch.device("cpu"))
        for call in (
            lambda: save(tmp_path, {"x": torch.ones(rank + 1)}),
            lambda: save(tmp_path, {"x": print if rank else 1}),
            lambda: save(tmp_path / str(rank), {}),
            lambda: Checkpoints().save(alone, tmp_path, {"model": shard(Net())}, {}),
        ):
            with pytest.raises(om.Error) as caught:
                call()
            said.append(caught.value.message)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            save(tmp_path, {"loss": rank + 0.5, "total": torch.tensor(rank), "same": {"a", "b"}})
        return said, [str(each.message) for each in warned]

    (said, warned), (also_said, _) = om.launch(main, 2)
    assert said == also_said
    assert "'x' is float32 (1,) on rank 0; float32 (2,) on rank 1" in said[0]
    assert said[1].startswith("on rank 1: cannot save 'x'")
    assert "the same path" in said[2]
    assert "other ranks hold parts of it" in said[3]
    assert warned == ["the ranks hold different values of 'loss', 'total'; the checkpoint has rank 0's"]
    assert load(tmp_path, {"loss": 0, "total": None}) == {"loss": 0.5, "total": 0}


def test_a_model_of_global_tensors_goes_on_in_another_layout_with_its_optimizer_and_ema(tmp_path):
    def story(ranks, sbp, resumes):
        torch.manual_seed(resumes)
        model, x = nn.Linear(3, 5).double(), torch.arange(6.0).view(2, 3).double()
        ema = om.EMA(model, 0.5)
        if ranks:
            where = om.placement("cpu", ranks)
            model, x = (om.to_global(each, where, om.sbp.broadcast) for each in (model, x))
            om.to_global(model, where, sbp)
        opt, row = torch.optim.Adam(model.parameters(), 0.1), model.weight.detach()[4]
        state = {"model": model, "opt": opt, "ema": ema}
        if resumes:
            load(tmp_path / "first", state)
        for _ in range(2):
            opt.zero_grad()
            model(x).square().sum().backward()
            opt.step()
            ema.update()
        return state | {"row": row, "gram": model.weight.detach().T @ model.weight.detach()}

    layouts = [([0, 1, 2], om.sbp.split(0)), ([2, 1], om.sbp.split(0)), ([1], om.sbp.broadcast), (None, None)]

    def main():
        save(tmp_path / "first", story(*layouts[0], False))
        for layout in layouts:
            save(tmp_path / "second", story(*layout, True))

    def contents(path):
        state = load(path, story(None, None, False))
        same(load(path, {"row": None})["row"], state["model"].weight.data[4].clone())
        return weights(state["model"]), state["ema"].state_dict()["averages"], state["gram"]

    om.launch(main, 3)
    results = [contents(path) for path in sorted((tmp_path / "second").iterdir())]
    torch.testing.assert_close(results, [results[-1]] * 4, rtol=1e-12, atol=1e-14)
