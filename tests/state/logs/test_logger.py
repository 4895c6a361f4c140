"""`run.logger`: its file, its trackers, and what it adds."""

import argparse
import contextlib
import errno
import itertools
import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from ranks import error_of, float64, warnings_of
from torch import nn

import onemesh as om
from onemesh.state.logs import metrics_file, progress_line, step_stats
from onemesh.state.storage import claims

SECRET = "made-up-secret"


def lines(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def _holding(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def scalars(folder):
    """As TensorBoard's own server in Python reads them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    read = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload()
    names = read.PluginTagToContent("scalars")
    return {name: [(e.step, e.tensor_proto.float_val[0]) for e in read.Tensors(name)] for name in names}


def train(folder, steps, to=()):
    """Saves after the third step only, so a job that stops later has logged more than it has saved."""
    with float64(), om.Run(device="cpu") as run:
        model = run.model(nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 1)), shard=True)
        opt, data = torch.optim.SGD(model.parameters(), 0.1), run.loader(torch.randn(17, 3), 5, shuffle=True)
        log = run.logger(folder, to=to, config=argparse.Namespace(rate=0.1, data=Path("rows"), token=SECRET))
        state = {"model": model, "opt": opt, "data": data, "log": log}
        run.resume(folder / "checkpoints", state)
        for step, x in data.steps(steps):
            opt.zero_grad()
            log(step, loss=run.backward(model(x).square().mean()))
            log(step, norm=nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            opt.step()
            if step == 2:
                run.save(folder / "checkpoints", state)
                log(step, note="saved")


def test_a_job_that_resumes_on_another_count_logs_each_step_once_with_one_ranks_values(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    one, many = tmp_path / "one", tmp_path / "many"
    train(one, 7)
    for ranks, steps in (3, 5), (2, 7):
        om.launch(train, ranks, many, steps, ["tensorboard"])
    for name in "step", "loss", "norm":
        assert [line[name] for line in lines(many)] == pytest.approx(
            [line[name] for line in lines(one)], 1e-9
        )
    assert lines(many)[2]["note"] == "saved"
    assert [line["step"] for line in lines(many, "metrics.dropped.jsonl")] == [3, 4]
    read = EventAccumulator(str(many)).Reload().Scalars("loss")
    assert [event.step for event in read] == list(range(7))
    assert [event.value for event in read] == pytest.approx([line["loss"] for line in lines(one)], 1e-6)
    assert json.loads((many / "config.json").read_text()) == {"rate": 0.1, "data": "rows", "token": "***"}
    assert _holding(SECRET, many) == []


def test_a_resume_that_finds_nothing_sets_all_aside_and_load_sets_nothing_aside(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 0}\n{"step": 9, "lo')
    train(tmp_path, 4)
    assert (tmp_path / "metrics.dropped.jsonl").read_text() == '{"step": 9, "lo\n{"step": 0}\n'
    with om.Run(device="cpu") as run:
        log = run.logger(tmp_path)
        run.load(tmp_path / "checkpoints", {"log": log})
        log(1, accuracy=float("nan"), skipped=None)
    assert [line["step"] for line in lines(tmp_path)] == [0, 1, 2, 3, 1]
    assert lines(tmp_path)[-1] == {"step": 1, "accuracy": "NaN"}


def through_real_clients(folder):
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    os.environ |= {name: str(folder) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    os.environ |= {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    os.environ["MLFLOW_TRACKING_URI"] = (folder / "mlflow").as_uri()
    sys.argv = ["train.py", "--token", SECRET, f"--other={SECRET}"]
    import mlflow

    said = warnings_of(lambda: [train(folder, steps, ["wandb", "mlflow"]) for steps in (3, 5)], UserWarning)
    (found,) = mlflow.search_runs(output_format="list")
    history = mlflow.MlflowClient().get_metric_history(found.info.run_id, "loss")
    return said, found.data.params, sorted((each.step, each.value) for each in history)


def test_wandb_and_mlflow_go_on_with_one_run(tmp_path):
    ((said, settings, history),) = om.launch(through_real_clients, 1, tmp_path)
    assert [text for text in said if "tracker" in text] == []
    assert settings == {"rate": "0.1", "data": "rows", "token": "***"}
    assert _holding(SECRET, tmp_path) == []
    assert history == [(line["step"], line["loss"]) for line in lines(tmp_path)]
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    sent = b"".join(path.read_bytes() for path in files)
    assert all(repr(line["loss"]).encode() in sent for line in lines(tmp_path))


def test_a_tracker_that_fails_is_dropped_with_one_warning(tmp_path):
    seen = []
    trackers = [lambda step, values: 1 / 0, lambda step, values: seen.append(step)]
    said = warnings_of(lambda: train(tmp_path, 2, trackers), UserWarning)
    assert ["ZeroDivisionError" in text for text in said] == [True]
    assert (seen, len(lines(tmp_path))) == ([0, 0, 1, 1], 2)


def with_a_slow_rank(folder):
    step_stats._SECONDS = 0.05
    with om.Run(device="cpu") as run:
        model, log = run.model(nn.Linear(2, 1)), run.logger(folder)

        def steps():
            for step, x in run.loader(torch.ones(8, 2), 4).steps(14):
                time.sleep(0.1 * run.rank)
                log(step, loss=run.backward(model(x).mean()))

        return warnings_of(steps, UserWarning)


def test_speed_memory_and_a_rank_that_stays_slow_are_told(tmp_path):
    said, others = om.launch(with_a_slow_rank, 2, tmp_path)
    assert [f"rank 1 on {os.uname().nodename} stays slow" in text for text in said + others] == [True]
    last = lines(tmp_path)[-1]
    assert last["slowest_rank"] == 1
    assert min(last["rows_per_second"], last["peak_memory_gib"], 1 - last["data_wait"]) > 0


def test_a_terminal_gets_a_progress_line_with_the_time_left(tmp_path, capsys, monkeypatch):
    train(tmp_path / "quiet", 2)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress_line, "_SECONDS", -1)
    train(tmp_path / "shown", 4)
    drawn = capsys.readouterr().err
    assert "step 1  50%  0:00:" in drawn
    assert drawn.rpartition("\x1b[K")[2].startswith("step 3  100%  0:00:00 left  loss ")


def on_a_gpu(folder, real):
    with om.Run(device="cuda") as run:
        log, value = run.logger(folder), torch.zeros((), dtype=torch.float64, device="cuda")
        for step in range(4):
            if real:
                torch.cuda.set_sync_debug_mode("error" if step else "default")
            log(step, value=value.add_(1))
            log(step, plain=step)
        if real:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_values_on_a_gpu_arrive_in_order_as_they_were_at_the_call(tmp_path, real):
    with contextlib.nullcontext() if real else om.testing.virtual_gpus(1):
        om.launch(on_a_gpu, 1, tmp_path, real)
    assert lines(tmp_path) == [{"step": step, "value": step + 1, "plain": step} for step in range(4)]


def test_bad_input_gets_one_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with om.Run(device="cpu") as run:
        log = run.logger(tmp_path)
        assert "but loss is a Tensor [3]" in error_of(lambda: log(0, loss=torch.ones(3)))
        assert "whole number, not 0.5" in error_of(lambda: log(0.5, loss=1))
        assert "cannot be named step" in error_of(lambda: log(0, step=1))
        assert "not 'tensorbord'" in error_of(lambda: run.logger(tmp_path, to=["tensorbord"]))
        assert "not a list" in error_of(lambda: run.logger(tmp_path, config=[1]))
        assert "cannot write to" in error_of(lambda: run.logger(tmp_path / "file"))
        assert "not the URL ftp://me:***@host" in error_of(lambda: run.logger("ftp://me:made-up@host"))
    assert "logger is closed" in error_of(lambda: log(0, loss=1))
    assert lines(tmp_path) == []


def test_what_is_logged_after_a_save_reaches_tensorboard_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):
        with om.Run(device="cpu") as run:
            log = run.logger(tmp_path, to="tensorboard")
            if not run.resume(tmp_path / "checkpoints", {"log": log}):
                log(0, loss=3)
                log(1, {"loss": 2})
                run.save(tmp_path / "checkpoints", {"log": log})
            log(1, {"valid/loss": 4})
            log(1, accuracy=5)
            log(2, loss=1)
    read = EventAccumulator(str(tmp_path)).Reload()
    found = {
        name: [(e.step, e.value) for e in read.Scalars(name)] for name in ("loss", "valid/loss", "accuracy")
    }
    assert found == {"loss": [(0, 3), (1, 2), (2, 1)], "valid/loss": [(1, 4)], "accuracy": [(1, 5)]}


class Stop(Exception):
    pass


def by_epoch_and_by_step(folder, stop=None, to=()):
    """Stops at the `stop`-th call of a logger. Some lines follow a save, and are not logged again."""
    calls = itertools.count()
    with om.Run(device="cpu") as run, contextlib.suppress(Stop):
        train, valid = run.logger(folder, to=to), run.logger(folder, to=to)
        state = {"log": train, "epoch": 0}
        run.resume(folder / "checkpoints", state)

        def log(logger, step, **values):
            logger(step, **values)
            if next(calls) == stop:
                raise Stop

        for epoch in range(state["epoch"], 3):
            log(train, epoch, rate=epoch)
            for step in range(3 * epoch, 3 * epoch + 3):
                log(train, step, loss=step)
            log(valid, epoch, loss=-1)
            log(train, epoch, accuracy=epoch)
            state["epoch"] += 1
            run.save(folder / "checkpoints", state)
            log(train, step, saved=1)


def logged(folder):
    return [(line["step"], *item) for line in lines(folder) for item in line.items() if item[0] != "step"]


@pytest.mark.parametrize("stop", range(21))
def test_a_job_that_stops_anywhere_leaves_the_values_of_an_unbroken_one(tmp_path, stop):
    by_epoch_and_by_step(tmp_path / "unbroken")
    for each in (stop, 2, None):
        by_epoch_and_by_step(tmp_path / "stopped", each)
    assert logged(tmp_path / "stopped") == logged(tmp_path / "unbroken")
    assert len(logged(tmp_path / "unbroken")) == 21


def test_tensorboard_hides_no_saved_value_of_two_loggers_that_count_differently(tmp_path):
    for stop in (16, None):
        by_epoch_and_by_step(tmp_path, stop, "tensorboard")
    found = scalars(tmp_path)
    assert [step for step, value in found["loss"] if value >= 0] == list(range(9))
    assert found["accuracy"] == [(0, 0), (1, 1), (2, 2)]
    assert len(list(tmp_path.glob("events.*"))) == 2


@pytest.mark.parametrize("change", ["line ends", "no position", "long lines"])
def test_without_its_place_in_the_file_a_resume_still_moves_no_saved_line(tmp_path, change, monkeypatch):
    by_epoch_and_by_step(tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        if change == "no position":
            patch.setattr(metrics_file.MetricsFile, "position", lambda file: None)
        by_epoch_and_by_step(tmp_path, 13)
    saved, path = logged(tmp_path), tmp_path / "metrics.jsonl"
    data = path.read_bytes()
    odd = b"".join(b'{"step": 6, "loss": %s}\n' % each for each in (b"[" * 10**5, b'"%s"' % (b"a" * 2**21)))
    path.write_bytes({"line ends": data.replace(b"\n", b"\r\n"), "long lines": data + odd}.get(change, data))
    by_epoch_and_by_step(tmp_path)
    assert not (tmp_path / "metrics.dropped.jsonl").exists()
    path.write_bytes(path.read_bytes().replace(odd, b""))
    assert (len(saved), logged(tmp_path)) == (14, logged(tmp_path / "unbroken"))


def test_a_resume_in_the_running_job_sets_aside_what_is_logged_again(tmp_path):
    with om.Run(device="cpu") as run:
        state = {"log": (log := run.logger(tmp_path))}
        log(0, loss=1)
        run.save(tmp_path, state)
        log(1, loss=float("nan"))
        run.resume(tmp_path, state)
        log(0, note="went back")
        log(1, loss=2)
    assert logged(tmp_path) == [(0, "loss", 1), (0, "note", "went back"), (1, "loss", 2)]
    assert lines(tmp_path, "metrics.dropped.jsonl") == [{"step": 1, "loss": "NaN"}]


def test_lines_outlast_a_full_disk_and_a_file_that_was_replaced(tmp_path, monkeypatch):
    def write_some(fd, data, at, real=os.pwrite, room=[7]):  # noqa: B006
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(fd, data[: room.pop()], at)

    with om.Run(device="cpu") as run:
        log = run.logger(tmp_path)
        log(0, loss=0)
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="kept for the next call"):
            patch.setattr(os, "pwrite", write_some)
            for step in (1, 2):
                log(step, loss=step)
        log(3, loss=3)
        (tmp_path / "edited").write_bytes((tmp_path / "metrics.jsonl").read_bytes())
        (tmp_path / "edited").replace(tmp_path / "metrics.jsonl")
        log(4, loss=4)
    assert lines(tmp_path) == [{"step": step, "loss": step} for step in range(5)]


def test_all_ranks_hear_that_another_job_logs_there(tmp_path):
    def main():
        with om.Run(device="cpu") as run:
            if run.rank:
                with run.alone():
                    run.logger(tmp_path)
            run.barrier()
            claims._DYING = 0
            said = error_of(lambda: run.logger(tmp_path))
            run.barrier()
            return said

    assert ["another job is logging" in said for said in om.launch(main, 2)] == [True, True]
