"""A save that is killed, or fails, never costs the newest complete checkpoint."""

import errno
import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from state.checkpoint.support import (
    Net,
    before_each_call,
    die_at,
    killed,
    load,
    same,
    save,
    shard,
    weights,
    world,
)
from torch import nn

import onemesh as om
from onemesh.state.checkpoint import Checkpoints, folder, load_weights, save_weights
from onemesh.state.storage.disk import Disk


def _state(step):
    return {"step": step, "a": torch.full((20_000,), step), "b": torch.full((20_000,), -step)}


def _step_in(path):
    """The step that resumes, which must come with its own tensors and without a fallback."""
    state = load(path, _state(-1))
    same(state, _state(state["step"]))
    return state["step"]


def test_sigkill_at_100_random_moments_loses_nothing(tmp_path):
    chance, start = random.Random(0), time.perf_counter()
    for _ in range(3):
        save(tmp_path, _state(0), keep=1)
    duration, step, interrupted = (time.perf_counter() - start) / 3, 0, 0
    for _ in range(100):
        ours, theirs = os.pipe()

        def work(step=step, theirs=theirs):
            for number in itertools.count(step + 1):
                os.write(theirs, b".")
                save(tmp_path, _state(number), keep=1)

        def moment(pid, ours=ours, theirs=theirs):
            os.close(theirs)
            os.read(ours, 1)
            time.sleep(chance.uniform(0, 3 * duration))
            os.kill(pid, signal.SIGKILL)

        assert killed(work, moment)
        finished = step + len(os.read(ours, 1000))
        os.close(ours)
        interrupted += any(name.endswith(".partial") for name in os.listdir(tmp_path))
        step = _step_in(tmp_path)
        assert step in (finished, finished + 1)
    assert interrupted
    assert [save(tmp_path, _state(0), keep=1).name] == os.listdir(tmp_path)


def test_a_kill_before_each_system_call_leaves_the_old_checkpoint_or_the_new(tmp_path):
    run, found = save(tmp_path / "run", _state(1)).parent, []
    for path in before_each_call(run, lambda: save(run, _state(2), keep=1)):
        found.append(_step_in(path))
        assert {_step_in(each.path) for each in folder.checkpoints(Disk(path))} <= {1, 2}
        assert [save(path, _state(3), keep=1).name] == os.listdir(path)
    assert found == sorted(found)
    assert min(found.count(1), found.count(2)) > 3


@pytest.mark.parametrize(("before", "after"), [(10**9, 10**9), (500, 500), (10**9, 500), (500, 10**9)])
def test_a_kill_during_save_weights_leaves_the_old_weights_or_the_new(tmp_path, before, after):
    def ones(value):
        return nn.ParameterList([torch.full((100,), value) for _ in range(2)])

    def held_by(path):
        load_weights(world(), model := ones(0.0), path)
        return torch.cat([*model]).unique().tolist()

    save_weights(world(), ones(1.0), hub := tmp_path / "hub", max_file_size=before)
    copies = before_each_call(hub, lambda: save_weights(world(), ones(2.0), hub, max_file_size=after))
    found = [held_by(path) for path in copies]
    assert found == [[1]] * found.count([1]) + [[2]] * found.count([2])
    assert min(found.count([1]), found.count([2])) > 0
    for path in copies:  # the next save clears away what was left
        save_weights(world(), ones(3.0), path, max_file_size=after)
        assert (held_by(path), len(os.listdir(path))) == ([3], 3 if after == 500 else 2)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_while_it_writes_leaves_the_checkpoint_before(tmp_path, victim):
    def main():
        save(tmp_path, _state(1))
        if world().rank == victim:
            die_at(2)
        save(tmp_path, _state(2), keep=1)

    with pytest.raises(om.RankError):
        om.launch(main, 2)
    assert _step_in(tmp_path) == 1


def _full(*args):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_at_any_write_leaves_the_checkpoint_before_and_no_litter(tmp_path, monkeypatch):
    first = save(tmp_path, _state(1))
    for name, count in (("pwrite", 4), ("fsync", 3), ("rename", 1)):
        for number in range(count):
            calls, real = itertools.count(), getattr(os, name)
            with monkeypatch.context() as patch, pytest.raises(om.CheckpointError, match="free some disk"):
                patch.setattr(
                    os, name, lambda *a, c=calls, n=number, r=real: (_full if next(c) == n else r)(*a)
                )
                save(tmp_path, _state(2), keep=1)
            assert os.listdir(tmp_path) == [first.name]
    assert _step_in(tmp_path) == 1


def test_a_write_that_the_system_refuses_on_one_rank_fails_on_all_and_the_job_can_go_on(tmp_path):
    def main():
        checkpoints, said = Checkpoints(), []
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        checkpoints.save(world(), tmp_path, _state(1), {})
        model = shard(Net(width=5000))
        if world().rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        for call in (
            lambda: checkpoints.save(world(), tmp_path, _state(2), {}, keep=1),
            lambda: [checkpoints.save(world(), tmp_path, _state(n), {}, keep=1, wait=False) for n in (3, 4)],
            lambda: [checkpoints.save(world(), tmp_path, _state(5), {}, wait=False), checkpoints.close()],
            lambda: save_weights(world(), model, tmp_path / "w.safetensors"),
        ):
            with pytest.raises(om.CheckpointError, match=r"on rank 1: .*File too large") as caught:
                call()
            said.append("background" in caught.value.message)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return said, _step_in(tmp_path), os.listdir(tmp_path), save(tmp_path, {})

    expected = [False, True, True, False], 1, ["checkpoint-000001"], tmp_path / "checkpoint-000002"
    assert om.launch(main, 2) == [expected] * 2


def test_a_background_save_holds_the_state_as_it_was_while_training_goes_on(tmp_path):
    def main():
        checkpoints, release, real = Checkpoints(), threading.Event(), os.pwrite
        os.pwrite = lambda *args: release.wait() and real(*args)
        model, history = shard(Net(1)), [1]
        state = {"model": model, "history": history, "array": torch.ones(3).numpy()}
        path = checkpoints.save(world(), tmp_path, state, {}, wait=False)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        history.append(2)
        state["array"] += 1
        world().barrier("training")
        early = path.exists()
        world().barrier("training")
        release.set()
        checkpoints.load(world(), tmp_path, state)
        return early, weights(model), state["history"], state["array"].tolist()

    same(om.launch(main, 2), [(False, weights(Net(1)), [1], [1.0] * 3)] * 2)


def test_a_background_save_is_finished_at_exit_and_its_failure_sets_the_status(tmp_path):
    script = """
import resource, torch, onemesh as om
run = om.Run(device="cpu")
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
run.save("small", {"w": torch.ones(10)}, wait=False)
run.save("large", {"w": torch.ones(100_000)}, wait=False)
"""
    done = subprocess.run([sys.executable, "-Bc", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "CheckpointError: the background save of" in done.stderr
    same(load(tmp_path / "small", {"w": None}), {"w": torch.ones(10)})


def test_a_launched_rank_finishes_its_background_save_or_fails_the_job(tmp_path):
    def main(step, limit):
        run = om.Run(device="cpu")
        if run.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        run.save(tmp_path, _state(step), wait=False)

    om.launch(main, 2, 1, 10**7)
    with pytest.raises(om.RankError):
        om.launch(main, 2, 2, 10**5)
    assert _step_in(tmp_path) == 1
