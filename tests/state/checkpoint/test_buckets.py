"""Checkpoints and weights on a real S3 server. Clients run in ranks, so this process stays safe to fork."""

import gc
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import s3fs.core
import torch
from click.testing import CliRunner
from ranks import thorough
from s3 import Server
from state.checkpoint.support import Net, load, same, save, shard, train, weights, world
from torch import nn

import onemesh as om
from onemesh.cli.inspect import command as inspect
from onemesh.state.checkpoint import Checkpoints, load_weights, save_weights, tensor_io
from onemesh.state.storage import remote

pytestmark = pytest.mark.skipif(not shutil.which("minio"), reason="needs minio")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    server.start()
    try:
        om.launch(lambda: server.use().mkdir("bucket"), 1)
        yield server
    finally:
        server.stop()


def _state(step, length=50_000):
    return {"step": step, "a": torch.full((length,), step), "b": torch.full((length,), -step)}


def _names(fs, url):
    fs.invalidate_cache()
    return sorted(name.rpartition("/")[2] for name in fs.ls(url) if "/.job-" not in name)


def test_sharded_on_3_ranks_resumes_on_2_and_weights_go_both_ways(server):
    url = "s3://bucket/a [1]/run"

    def make(seed):
        model = shard(Net(seed))
        return {"model": model, "opt": torch.optim.AdamW(model.parameters(), 0.1)}

    def first():
        fs, run, state = server.use(), om.Run(device="cpu"), make(1)
        assert not run.resume(url, state)
        for wait in (True, False, True):
            train(*state.values(), 1)
            newest = run.save(url, state, keep=2, wait=wait)
        run.save_weights(state["model"], "s3://bucket/one.safetensors")
        for _ in range(2):
            run.save_weights(state["model"], "s3://bucket/hub", max_file_size=500)
        return newest, _names(fs, url), len(_names(fs, "s3://bucket/hub")), weights(state["model"])

    def second():
        server.use()
        run, state = om.Run(device="cpu"), make(2)
        assert run.resume(url, state)
        loaded, others = [weights(state["model"])], [shard(Net(3)), shard(Net(4))]
        for model, name in zip(others, ("one.safetensors", "hub"), strict=True):
            run.load_weights(model, f"s3://bucket/{name}")
        train(*state.values(), 1)
        shown = CliRunner().invoke(inspect, [url, "--verify"]).output.count(" verified")
        return loaded + [weights(each) for each in others], weights(state["model"]), shown

    newest, names, files, saved = om.launch(first, 3)[0]
    assert (newest, names, files) == (
        f"{url}/checkpoint-000003",
        ["checkpoint-000002", "checkpoint-000003"],
        6,
    )
    loaded, trained, shown = om.launch(second, 2)[1]
    same((loaded, shown), ([saved] * 3, 2))
    plain = Net(1)
    train(plain, torch.optim.AdamW(plain.parameters(), 0.1), 4)
    torch.testing.assert_close(trained, weights(plain), rtol=1e-9, atol=1e-12)


def test_a_rank_fetches_its_own_bytes_once_and_in_few_requests(server):
    def main():
        server.use()
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(20)))
        om.Run(device="cpu").model(model, shard=True)
        state = {"model": model, "counters": [torch.ones(()) for _ in range(100)]}
        save("s3://bucket/ranges", state)
        save_weights(world(), model, "s3://bucket/ranges.safetensors")
        fetched, real = [], s3fs.core.S3FileSystem._cat_file

        async def counted(*args, **kwargs):
            fetched.append(len(data := await real(*args, **kwargs)))
            return data

        s3fs.core.S3FileSystem._cat_file = counted
        load("s3://bucket/ranges", state)
        first = len(fetched), sum(fetched)
        load_weights(world(), model, "s3://bucket/ranges.safetensors")
        return *first, sum(fetched) - first[1]

    for requests, *sizes in om.launch(main, 2):
        assert requests < 15
        assert all(10 << 20 < size < 21 << 19 for size in sizes)


def test_all_parts_of_an_upload_but_the_last_are_equally_large_as_r2_demands(server):
    def main():
        server.use()
        remote._PART, sizes, real = 5 << 20, [], s3fs.core.S3File._call_s3

        def noted(file, method, *args, **kwargs):
            sizes.extend([len(kwargs["Body"])] if method == "upload_part" else [])
            return real(file, method, *args, **kwargs)

        s3fs.core.S3File._call_s3 = noted
        state = {"w": [torch.rand(100_003 * n) for n in range(1, 10)]}
        save("s3://bucket/parts", state)
        same(load("s3://bucket/parts", {"w": None}), state)
        return sizes

    *whole, last = om.launch(main, 1)[0]
    assert (whole, last <= 5 << 20) == ([5 << 20] * 3, True)


@thorough
def test_30_kills_during_saves_lose_nothing(server):
    url = "s3://bucket/kills"

    def saver(step, pipe):
        server.use()
        checkpoints = Checkpoints()
        checkpoints.save(world(), url, _state(step + 1), {}, keep=1)
        for number in itertools.count(step + 2):
            os.write(pipe, b".")
            checkpoints.save(world(), url, _state(number), {}, keep=1)

    def main():
        fs, chance, step, interrupted = server.use(), random.Random(0), 0, 0
        save(url, _state(0))
        for _ in range(30):
            ours, theirs = os.pipe()
            if not (pid := os.fork()):
                try:
                    saver(step, theirs)
                finally:
                    os._exit(1)
            os.close(theirs)
            assert os.read(ours, 1)
            time.sleep(chance.uniform(0, 0.15))
            os.kill(pid, signal.SIGKILL)
            assert os.waitpid(pid, 0)[1] == signal.SIGKILL
            finished = step + 1 + len(os.read(ours, 1000))
            os.close(ours)
            interrupted += any(name.endswith(".partial") for name in _names(fs, url))
            state = load(url, _state(-1))
            step = state["step"]
            same(state, _state(step))
            assert step in (finished, finished + 1)
        newest = save(url, _state(0), keep=1)
        fs.invalidate_cache()
        return interrupted, fs.find(url) == [
            f"{newest[5:]}/{n}" for n in ("manifest.json", "rank-0.safetensors")
        ]

    interrupted, is_tidy = om.launch(main, 1)[0]
    assert interrupted >= 5
    assert is_tidy


def test_a_server_that_is_away_is_waited_for_and_one_that_stays_away_costs_only_that_save(server, tmp_path):
    url, length = "s3://bucket/away", 500_000

    def main():
        server.use(AWS_MAX_ATTEMPTS="1")
        s3fs.core.S3FileSystem.retries = 1  # its own attempts would outlast this absence
        remote._PART, checkpoints, real, due = 5 << 20, Checkpoints(), s3fs.core.S3File.write, []
        checkpoints.save(world(), url, _state(1), {})

        def write_and_stop_the_server(file, data):
            if file.tell() > 5 << 20 and due:  # one part is uploaded
                (tmp_path / f"stop {due[0]}").touch()
                _await(tmp_path / f"stopped {due.pop()}")
            return real(file, data)

        s3fs.core.S3File.write = write_and_stop_the_server
        due.append("short")
        checkpoints.save(world(), url, _state(2, length), {}, keep=1)
        assert (tmp_path / "starting short").exists()
        due.append("long")
        os.environ["ONEMESH_STORAGE_PATIENCE"] = "0.2"
        with pytest.raises(om.CheckpointError, match=r"(?s)cannot write s3://.*Earlier saves are untouched"):
            checkpoints.save(world(), url, _state(3, length), {}, keep=1)
        (tmp_path / "failed").touch()
        _await(tmp_path / "started long")
        same(load(url, _state(0, length)), _state(2, length))
        checkpoints.save(world(), url, _state(4), {}, keep=1)
        return load(url, _state(0))["step"]

    def outages():
        for name in ("short", "long"):
            _await(tmp_path / f"stop {name}")
            server.stop()
            (tmp_path / f"stopped {name}").touch()
            time.sleep(1) if name == "short" else _await(tmp_path / "failed")
            (tmp_path / f"starting {name}").touch()
            server.start()
            (tmp_path / f"started {name}").touch()

    thread = threading.Thread(target=outages, daemon=True)
    thread.start()
    assert om.launch(main, 1) == [4]
    thread.join()


def _await(path):
    deadline = time.monotonic() + 100
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_damaged_object_is_named_and_the_checkpoint_before_resumes(server):
    def main():
        fs = server.use()
        for words, name, damage in (
            (
                "does not match its checksum in 'a'",
                "rank-0.safetensors",
                lambda b: b[:9000] + b"?" + b[9001:],
            ),
            ("has 100 bytes, not", "rank-0.safetensors", lambda data: data[:100]),
            ("rank-0.safetensors is missing", "rank-0.safetensors", None),
            ("manifest.json is missing", "manifest.json", None),
        ):
            url = f"s3://bucket/damage/{len(words)}"
            save(url, _state(1))
            file = f"{save(url, _state(2))}/{name}"
            fs.pipe_file(file, damage(fs.cat_file(file))) if damage else fs.rm_file(file)
            with pytest.raises(om.CheckpointError, match=words):
                load(url, _state(0))
            state, checkpoints = _state(0), Checkpoints()
            with pytest.warns(om.CheckpointWarning, match=words):
                checkpoints.resume(world(), url, state)
            same(state, _state(1))
            checkpoints.save(world(), url, state, {}, keep=2)
            assert "checkpoint-000001" in _names(fs, url)

    om.launch(main, 1)


def test_a_second_job_is_refused_and_an_upload_that_fails_replaces_no_weights(server):
    def main():
        server.use()
        run, model = om.Run(device="cpu"), Net(1)
        if run.rank == 0:
            with run.alone():
                run.save("s3://bucket/two", {})
                run.save_weights(model, "s3://bucket/two.safetensors")
        run.barrier()
        if run.rank == 1:
            with run.alone():
                with pytest.raises(om.CheckpointError, match="another job is saving to s3://bucket/two"):
                    run.save("s3://bucket/two", {})
                tensor_io.is_finite = None
                with pytest.raises(om.CheckpointError, match="cannot write"):
                    run.save_weights(Net(2), "s3://bucket/two.safetensors")
                gc.collect()
        run.load_weights(model, "s3://bucket/two.safetensors")
        return weights(model)

    same(om.launch(main, 2), [weights(Net(1))] * 2)


def test_wrong_credentials_and_a_missing_bucket_fail_at_once_and_never_mean_no_checkpoint(server):
    def main():
        run, model = om.Run(device="cpu"), nn.Linear(1, 1)
        warnings.simplefilter("error", om.CheckpointWarning)
        for url, changes, words in (
            ("s3://bucket/x", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "access is denied.*AWS_ACCESS_KEY_ID"),
            ("s3://bucket/x", {"AWS_ACCESS_KEY_ID": "unknown"}, "access is denied"),
            ("s3://bucket/x", {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "credentials"),
            ("s3://buckte/x", {}, "the bucket of s3://buckte/x does not exist"),
            ("s3://buckte", {}, "the bucket of s3://buckte does not exist"),
        ):
            fs = server.use(**changes)
            for call in (run.resume, run.load, run.save):
                with pytest.raises(om.CheckpointError, match=f"(?s){words}"):
                    call(url, {})
            for call in (run.load_weights, run.save_weights):
                with pytest.raises(om.CheckpointError, match=f"(?s){words}"):
                    call(model, url)
        return fs.ls("")

    assert om.launch(main, 2) == [["bucket"]] * 2


def test_a_background_save_as_a_scripts_last_line_is_finished_and_leaves_no_claim(server):
    script = (
        "import torch, onemesh as om; om.Run().save('s3://bucket/last', {'w': torch.ones(9)}, wait=False)"
    )
    # To look up a name takes a thread pool, which Python closes before it waits for threads.
    variables = server.variables(AWS_ENDPOINT_URL=f"http://localhost:{server.port}")
    env = {name: value for name, value in (os.environ | variables).items() if value is not None}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert om.launch(lambda: server.use().ls("bucket/last"), 1) == [["bucket/last/checkpoint-000001"]]
