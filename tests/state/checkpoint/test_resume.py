"""Whole training scripts, stopped and resumed, against ones that never stopped."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import THOROUGH, distance, on_ranks
from state.checkpoint.support import same, weights, whole
from torch import nn
from torch.utils.data import TensorDataset

import onemesh as om


def _script(path, shard=False, stop=None, stop_after_epoch=None, wait=True):
    def script(run):
        rows = TensorDataset(torch.randn(23, 5).double(), torch.randint(3, (23,)), torch.arange(23))
        net = nn.Sequential(nn.Linear(5, 7), nn.Dropout(0.3), nn.Tanh(), nn.Linear(7, 3)).double()
        model = run.model(net, shard=shard)
        opt = torch.optim.AdamW(model.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=12)
        data = run.loader(rows, batch_size=7, shuffle=True)
        ema = om.EMA(model, decay=0.9, warmup=True)
        state = {"model": model, "opt": opt, "schedule": schedule, "data": data, "ema": ema, "step": 0}
        resumed, seen = run.resume(path, state), []
        assert resumed == (state["step"] > 0)
        for epoch in data.epochs(3):
            for x, y, ids in data:
                opt.zero_grad()
                run.backward(F.cross_entropy(model(x), y))
                opt.step()
                schedule.step()
                ema.update()
                state["step"] += 1
                seen.append(run.gather(ids).tolist())
                if state["step"] == stop:
                    run.save(path, state, wait=wait)
                    return seen, None
            seen.append(f"end of epoch {epoch}")
            run.save(path, state, keep=3, wait=wait)
            if epoch == stop_after_epoch:
                return seen, None
        return seen, (weights(model), {key: whole(t) for key, t in ema.state_dict()["averages"].items()})

    return script


def _in_one_world(n, scripts):
    """By rank, the result of each script, which has a Run of its own."""
    scripts = list(scripts)

    def main():
        results = []
        for script in scripts:
            with om.Run(device="cpu") as run:
                results.append(script(run))
        return results

    return [main()] if n == 1 else om.launch(main, n)


@pytest.mark.parametrize("sharded_before", [False, True] if THOROUGH else [True])
def test_a_stop_in_mid_epoch_on_3_ranks_changes_nothing_on_any_number(tmp_path, sharded_before):
    never = _script(tmp_path / "never", sharded_before)
    stopped = _script(tmp_path / "stopped", sharded_before, stop=6, wait=False)
    (all_seen, expected), (before, _) = _in_one_world(3, [never, stopped])[0]
    for n, shards in [(3, [sharded_before]), *((n, [False, True]) for n in (1, 2, 4))]:
        paths = [shutil.copytree(tmp_path / "stopped", tmp_path / f"{n}-{shard}") for shard in shards]
        for after, result in _in_one_world(n, map(_script, paths, shards))[-1]:
            assert before + after == all_seen
            assert max(map(distance, result, expected)) <= (0 if n == 3 else 1e-9), n


def test_a_script_that_is_run_again_repeats_and_skips_nothing(tmp_path):
    stops = [{"stop_after_epoch": epoch} for epoch in range(3)] + [{"stop": 8}]
    paths = [tmp_path / str(number) for number in range(len(stops))]
    stopped = [_script(path, **stop) for path, stop in zip(paths, stops, strict=True)]
    (all_seen, expected), *firsts = _in_one_world(2, [_script(tmp_path / "never"), *stopped])[0]
    for (before, _), (after, result) in zip(firsts, _in_one_world(2, map(_script, paths))[0], strict=True):
        assert before + after == all_seen
        same(result, expected)


def test_a_hand_written_loop_below_lines_that_draw_goes_on_on_other_ranks(tmp_path):
    def script(path, stop):
        def main(run):
            rows, model = torch.randn(23, 5).double(), run.model(nn.Linear(5, 1).double())
            opt = torch.optim.SGD(model.parameters(), lr=0.05)
            held_out = run.loader(rows, 9, shuffle=True)
            run.resume(path, state := {"model": model, "step": 0})
            shift = sum(run.sum(x.sum()) for x in held_out) * np.random.rand()
            for step in range(state["step"], stop):
                shift = np.random.rand() + next(run.gather(x)[0] for x in held_out)
                x = run.split(lambda: rows[torch.randperm(23)[:7]])
                opt.zero_grad()
                run.backward(model(F.dropout(x + shift)).square().mean())
                opt.step()
                state["step"] = step + 1
                run.save(path, state)
            return weights(model)

        return main

    on_ranks(2, script(tmp_path / "stopped", 2))
    (expected,) = on_ranks(1, script(tmp_path / "never", 4))
    assert distance(on_ranks(3, script(tmp_path / "stopped", 4))[-1], expected) < 1e-9


def test_ranks_whose_generators_differ_each_get_their_own_back_and_new_ranks_get_one(tmp_path):
    def first(run):
        torch.manual_seed(run.rank + 10)
        run.save(tmp_path, {})
        return torch.rand(2)

    def again(run):
        run.load(tmp_path, {}, run_state=True)
        return torch.rand(2)

    draws = on_ranks(2, first, exact=False)
    assert not torch.equal(*draws)
    same(on_ranks(2, again, exact=False), draws)
    same(on_ranks(3, again, exact=False), [draws[0]] * 3)


def test_one_rank_can_save_alone_and_all_can_load_that(tmp_path):
    def script(run):
        model = run.model(nn.Linear(2, 2))
        expected = weights(model)
        if run.rank == 1:
            with run.alone():
                run.save(tmp_path / "ckpt", {"model": model}, wait=False)
                run.save_weights(model, tmp_path / "w.safetensors")
        first, second = run.model(nn.Linear(2, 2)), run.model(nn.Linear(2, 2), shard=True)
        run.load(tmp_path / "ckpt", {"model": first})
        run.load_weights(second, tmp_path / "w.safetensors")
        same([weights(first), weights(second)], [expected] * 2)

    on_ranks(2, script)
