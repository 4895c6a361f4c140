"""What must stay in a folder, and who may save to it."""

import errno
import json
import os
import re
import shutil
import signal
import time
import warnings

import pytest
import torch
from state.checkpoint.support import Net, before_each_call, killed, load, same, save, shard, weights, world
from state.checkpoint.test_versions import HERE, make_state
from torch import nn

import onemesh as om
from onemesh.state.checkpoint import Checkpoints, load_weights, save_weights
from onemesh.state.storage import claims


def _numbers(path):
    return sorted(int(name[-6:]) for name in os.listdir(path) if name.startswith("checkpoint-"))


def _spoiled(value=torch.nan, dtype=torch.float32):
    model = nn.Linear(1024, 600, dtype=dtype)
    model.weight.data[-1, -1] = value
    return model


@pytest.mark.parametrize("wait", [True, False])
def test_keep_spares_the_last_finite_weights_and_all_calls_say_so(tmp_path, wait):
    with om.Run(device="cpu") as run:
        for _ in range(2):
            run.save(tmp_path, {"model": _spoiled(0)}, keep=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # a job that was started again knows it from the files
            with om.Run(device="cpu") as run:
                for value in (torch.nan, -torch.inf):
                    run.save(tmp_path, {"model": _spoiled(value)}, keep=2, wait=wait)
    assert [bool(re.search("'model/weight'.*000002", str(each.message))) for each in caught] == [True] * 4
    assert _numbers(tmp_path) == [2, 5, 6]
    with om.Run(device="cpu") as run:
        with pytest.warns(om.CheckpointWarning, match="000006 has weights that are not finite"):
            run.load(tmp_path, {"model": _spoiled(0)})
        with pytest.warns(om.CheckpointWarning, match="not finite: 'weight'"):
            run.save_weights(_spoiled(), tmp_path / "w.safetensors")
        with pytest.warns(om.CheckpointWarning, match="not finite"):
            run.save(tmp_path / "plain", {"model": _spoiled().state_dict()})
        run.save(tmp_path, {"model": _spoiled(0)}, keep=2)
        assert _numbers(tmp_path) == [2, 5, 6, 7]
        run.save(tmp_path, {"model": _spoiled(0)}, keep=2)
    assert _numbers(tmp_path) == [7, 8]


def _filled(value, dtype=torch.float32):
    model = nn.Linear(2, 2, dtype=dtype)
    nn.init.constant_(model.weight, value)
    return model


@pytest.mark.filterwarnings("ignore::onemesh.CheckpointWarning")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("wait", [True, False])
def test_resume_takes_the_newest_finite_weights_and_no_later_job_deletes_the_rest(tmp_path, bad, wait):
    def job(*values):
        with om.Run(device="cpu") as run, warnings.catch_warnings(record=True) as said:
            state = {"model": _filled(bad), "saved": None}
            run.resume(tmp_path, state)
            assert state["saved"] is None or state["model"].weight.eq(state["saved"]).all()
            for value in values:
                run.save(tmp_path, {"model": _filled(value), "saved": value}, keep=1, wait=wait)
        return state["saved"], _numbers(tmp_path), [str(each.message) for each in said]

    assert job(1, 2, bad)[:2] == (None, [2, 3])
    resumed, left, (said,) = job(bad, bad)
    assert (resumed, left) == (2, [2, 3, 5])
    assert re.search(r"(?s)older .*000002.*stay until you delete.*000003 has weights that are not", said)
    assert job(6)[:2] == (2, [3, 5, 6])
    assert job(7, 8) == (6, [3, 5, 8], [])
    shutil.rmtree(tmp_path / "checkpoint-000008")
    with pytest.raises(om.CheckpointError, match="is whole and finite"):
        Checkpoints().resume(world(), tmp_path, {"model": _filled(bad)})


@pytest.mark.filterwarnings("ignore::onemesh.CheckpointWarning")
def test_a_parameter_with_infinities_by_design_resumes_until_another_is_spoiled(tmp_path):
    def state(value):
        mask = nn.Parameter(torch.tensor([0, -torch.inf]))
        return {"model": _filled(value), "mask": mask, "bare": torch.full((1,), value, requires_grad=True)}

    for value in (1.0, 2.0, torch.nan, torch.nan):
        save(tmp_path, state(value), keep=1)
    assert _numbers(tmp_path) == [2, 4]
    with pytest.warns(om.CheckpointWarning, match="not finite: 'model/weight', 'bare'$"):
        Checkpoints().resume(world(), tmp_path, live := state(0.0))
    assert (live["model"].weight[0, 0], live["bare"]) == (2, 2)


@pytest.mark.filterwarnings("ignore::onemesh.CheckpointWarning")
def test_weights_of_version_1_are_read_to_see_whether_they_are_finite(tmp_path):
    for number in (1, 2):
        newest = shutil.copytree(HERE / "version_1", tmp_path / f"checkpoint-00000{number}")
    piece = json.loads((newest / "manifest.json").read_text())["tensors"]["model/1.weight"]["pieces"][-1]
    with open(newest / piece["file"], "r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * 8, piece["offset"])
    with om.Run(device="cpu") as run, pytest.warns(om.CheckpointWarning, match="finite: 'model/1.weight'"):
        assert run.resume(tmp_path, {"model": make_state(run, False)["model"]})


def test_masks_best_losses_and_sums_that_overflow_are_no_broken_weights(tmp_path):
    model = _spoiled(0, torch.float16)
    model.weight.data.fill_(60000)
    model.register_buffer("mask", torch.full((2, 2), -torch.inf))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save(tmp_path, {"model": model, "best": torch.tensor(torch.inf)})
        save_weights(world(), model, tmp_path / "weights")


def test_one_ranks_shard_makes_a_checkpoint_not_finite(tmp_path):
    def main():
        model = shard(Net())
        save(tmp_path, {"model": model})
        if world().rank == 1:
            model.embed.weight.data.to_local()[0, 0] = torch.nan
        save(tmp_path, {"model": model}, keep=1)
        Checkpoints().resume(world(), tmp_path, {"model": model})
        return weights(model)

    same(om.launch(main, 2), [weights(Net())] * 2)
    assert _numbers(tmp_path) == [1, 2]


def test_checkpoints_that_do_not_say_whether_they_are_finite_stay_until_one_is(tmp_path):
    for number in (1, 2):
        shutil.copytree(HERE / "version_1", tmp_path / f"checkpoint-00000{number}")
        (tmp_path / f"checkpoint-00000{number}" / ".gitattributes").unlink()
    with pytest.warns(om.CheckpointWarning):
        save(tmp_path, {"model": _spoiled()}, keep=1)
    assert _numbers(tmp_path) == [1, 2, 3]
    save(tmp_path, {"model": _spoiled(0)}, keep=1)
    assert _numbers(tmp_path) == [4]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("name", ["rank-0.safetensors", "manifest.json"])
def test_a_broken_checkpoint_does_not_count_as_kept(tmp_path, name, damage):
    with om.Run(device="cpu") as run:
        run.save(tmp_path, {})
        damage(run.save(tmp_path, {}) / name)
        run.save(tmp_path, {}, keep=2)
    assert _numbers(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize(
    "pattern", [".{}.Ab12Cd", "{}.8f3a91c2.partial", "{}_.gstmp", "{}.part", ".tmp{:.2}"]
)
def test_a_half_copied_folder_never_starts_a_job_from_scratch(tmp_path, pattern):
    path = save(tmp_path / "run", {"step": 1})
    for file in list(path.iterdir()):
        file.rename(file.with_name(pattern.format(file.name)))
    places = [path.parent, path] + [shutil.copytree(path, tmp_path / "best")] * ("{}" in pattern)
    for place in places:
        with pytest.raises(om.CheckpointError, match=r"(?s)is whole.*being copied"):
            Checkpoints().resume(world(), place, {"step": 0})


@pytest.fixture(params=["lock", "lease", "lease of another machine"])
def claimed_by(request, monkeypatch):
    if request.param != "lock":
        monkeypatch.setattr(claims, "_is_shared", lambda folder: True)
        monkeypatch.setattr(claims.fcntl, "flock", lambda *args: None)
    if "another" in request.param:
        monkeypatch.setattr(claims, "_machine", lambda: str(os.getpid()))
    monkeypatch.setattr(claims, "_DYING", 0.1)
    monkeypatch.setattr(claims, "_RENEWAL", 0.1)
    monkeypatch.setattr(claims, "_LAPSE", 1.5)


def test_a_second_job_is_refused_but_not_once_the_first_was_killed(tmp_path, claimed_by):
    ours, theirs = os.pipe()

    def first():
        run = om.Run(device="cpu")
        run.save(tmp_path, {"job": "first"})
        if not (worker := os.fork()):  # as a loader's, it outlives its rank
            time.sleep(60)
        os.write(theirs, b"%d" % worker)
        time.sleep(60)

    def second(pid):
        worker = int(os.read(ours, 20))
        try:
            with pytest.raises(om.CheckpointError, match=f"another job is saving to {tmp_path}"):
                save(tmp_path, {"job": "second"}, keep=1)
            assert (_numbers(tmp_path), load(tmp_path, {"job": ""})) == ([1], {"job": "first"})
            os.kill(pid, signal.SIGKILL)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            save(tmp_path, {"job": "again"}, keep=1)
        finally:
            os.kill(worker, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)

    assert killed(first, second)
    assert os.listdir(tmp_path) == ["checkpoint-000002"]


def test_a_job_that_was_taken_for_dead_is_then_the_second(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_is_shared", lambda folder: True)
    checkpoints = Checkpoints()
    checkpoints.save(world(), tmp_path, {}, {})
    (mine,) = tmp_path.glob(".job-*")
    parent = {"pid": os.getppid(), "started": claims.psutil.Process(os.getppid()).create_time()}
    (tmp_path / ".job-00000000-0.json").write_text(json.dumps(json.loads(mine.read_text()) | parent))
    mine.unlink()
    with pytest.raises(om.CheckpointError, match=f"another job .*: process {os.getppid()} on"):
        checkpoints.save(world(), tmp_path, {}, {})
    checkpoints.close()


@pytest.mark.parametrize(
    "text", ["[" * 4000, " " * 5000, "[]", '{"pid": "a", "time": "b"}', '{"time": 1e999}'], ids=range(5)
)
def test_a_lease_that_is_none_of_ours_lapses(tmp_path, monkeypatch, text):
    monkeypatch.setattr(claims, "_is_shared", lambda folder: True)
    monkeypatch.setattr(claims, "_RENEWAL", 0.1)
    monkeypatch.setattr(claims, "_LAPSE", 0.02)
    (tmp_path / ".job-00000000-0.json").write_text(text)
    save(tmp_path, {})
    assert os.listdir(tmp_path) == ["checkpoint-000001"]


def test_a_second_job_gets_no_logger_on_a_live_folder_and_changes_nothing(tmp_path, claimed_by):
    (ours, theirs), (waits, goes) = os.pipe(), os.pipe()

    def first():
        with om.Run(device="cpu") as run:
            log = run.logger(tmp_path, config={"job": 1})
            log(0, job=1)
            os.write(theirs, b".")
            os.read(waits, 1)
            log(1, job=1)

    def second(pid):
        os.read(ours, 1)
        try:
            with om.Run(device="cpu") as run:
                with pytest.raises(om.UnavailableError, match=f"another job is logging to {tmp_path}"):
                    run.logger(tmp_path, config={"job": 2})
                run.save(tmp_path, {})  # that is another claim
        finally:
            os.write(goes, b".")

    assert not killed(first, second)
    with om.Run(device="cpu") as run:
        run.logger(tmp_path)(2, job=2)
    assert [json.loads(line)["job"] for line in (tmp_path / "metrics.jsonl").open()] == [1, 1, 2]
    assert json.loads((tmp_path / "config.json").read_text()) == {"job": 1}
    assert not list(tmp_path.glob(".*"))


def test_ranks_of_one_job_may_each_save_alone_to_its_folder(tmp_path):
    def main():
        run = om.Run(device="cpu")
        for turn in (1, 0, None, 1):
            if turn is None:
                run.save(tmp_path, {})
            elif turn == run.rank:
                with run.alone():
                    run.save(tmp_path, {})
            run.barrier()

    om.launch(main, 2)
    assert _numbers(tmp_path) == [1, 2, 3, 4]


@pytest.fixture
def mounted_bucket(monkeypatch):
    """As Mountpoint for S3: no rename, and a file is written once, from start to end, by who made it."""
    real_open, real_write = os.open, os.pwrite

    def refuse(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def open_(path, flags, *args, **options):
        assert not (flags & os.O_WRONLY and os.path.isfile(path) and not flags & os.O_TRUNC)
        return real_open(path, flags, *args, **options)

    def write(fd, data, offset):
        assert offset == os.fstat(fd).st_size
        return real_write(fd, data, offset)

    for name in ("rename", "replace", "link", "ftruncate"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(os, "open", open_)
    monkeypatch.setattr(os, "pwrite", write)


def test_a_mount_that_can_neither_rename_nor_share_a_file_works(tmp_path, mounted_bucket):
    def main():
        for seed in (1, 2, 3):
            model = shard(Net(seed))
            save(tmp_path / "run", {"model": model}, keep=2)
            save_weights(world(), model, tmp_path / "hub", max_file_size=500)
            save_weights(world(), model, tmp_path / "w.safetensors")

    om.launch(main, 3)
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-000002", "checkpoint-000003"]
    assert not list(tmp_path.rglob(".*"))
    models = [load(tmp_path / "run", {"model": Net()})["model"], Net(), Net()]
    load_weights(world(), models[1], tmp_path / "hub")
    load_weights(world(), models[2], tmp_path / "w.safetensors")
    same([weights(each) for each in models], [weights(Net(3))] * 3)


@pytest.mark.parametrize("earlier", [0, 1])
def test_there_a_kill_before_each_system_call_leaves_no_damage(tmp_path, mounted_bucket, earlier):
    run, found = tmp_path / "run", []
    run.mkdir()
    if earlier:
        save(run, {"step": 1})
    for path in before_each_call(run, lambda: save(run, {"step": 2}, keep=1)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            Checkpoints().resume(world(), path, state := {"step": 0})
        found.append(state["step"])
        assert [save(path, state, keep=1).name] == os.listdir(path)
    assert (found, set(found)) == (sorted(found), {earlier, 2})


def test_a_mark_that_a_copy_has_left_beside_a_whole_checkpoint_costs_nothing(tmp_path):
    save(tmp_path, {"step": 1})
    (tmp_path / ".checkpoint-000001.0123abcd.partial").touch()
    assert load(tmp_path, {"step": 0}) == {"step": 1}
    save(tmp_path, {"step": 2})
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-000001", "checkpoint-000002"]
