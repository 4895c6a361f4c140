"""The ranks of `onemesh spread` against `python script.py`: the same files, and the same output."""

import atexit
import http.server
import json
import os
import runpy
import signal
import sys
import textwrap
import threading
from pathlib import Path

import jobs
import pytest
import torch
from jobs import Job
from ranks import thorough

from onemesh.job.launcher import Script
from onemesh.tools.sandbox.sandboxed_job import sandbox
from onemesh.tools.spread import Spread

SCRIPTS = Path(__file__).parent / "scripts"


class Trial:
    """One run of a script in a new folder, on `n` ranks, or without `n` as `python` runs it."""

    def __init__(self, folder, script, n=None, *options, args=(), env=None):
        self.work, self.witness = folder / "work", folder / "witness"
        for each in (self.work, self.witness):
            each.mkdir(parents=True)
        (folder / "input").write_text("one\ntwo\nthree\nfour\n")
        script = str(SCRIPTS / script)

        def enter():
            os.chdir(self.work)
            os.dup2(os.open(folder / "input", os.O_RDONLY), 0)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
            sys.dont_write_bytecode = True
            sys.path.insert(1, str(SCRIPTS))
            sys.meta_path[:] = [each for each in sys.meta_path if "pytest" not in type(each).__module__]
            if n is None:  # in a fork, which has the imports already
                atexit._clear()
                sys.argv, sys.stdin = [script, *args], open(0)  # noqa: SIM115
                for value in runpy.run_path(script, run_name="__main__").values():
                    if isinstance(value, type(sys.stdin)) and value is not sys.stdout:
                        value.close()
                atexit._run_exitfuncs()
                sys.exit(sys.stdout.flush())

        env = {"WITNESS": str(self.witness), **(env or {})}
        self.job = Job(folder, "spread", "-n", n, *options, script, *args, before=enter, env=env)

    def end(self, code=0):
        with self.job:
            assert self.job.wait().code == code, self.job.err
            assert self.job.processes() == []
        return self

    def seen(self):
        return [path.read_text() for path in sorted(self.witness.iterdir()) if not path.suffix]

    def files(self):
        def describe(path):
            return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()

        return {
            str(path.relative_to(self.work)): (path.lstat().st_mode, describe(path))
            for path in self.work.rglob("*")
        }

    def errors(self):
        """Without what onemesh says of its own."""
        lines = self.job.err.splitlines()
        return [line for line in lines if not any(word in line for word in ("onemesh", "SpeedWarning", "  "))]


def assert_agree(n, *trials):
    seen = [text for trial in trials for text in trial.seen()]
    assert seen[0] and seen == [seen[0]] * n


def write(folder, body):
    (folder / "train.py").write_text(
        "import os, signal, sys, time, torch\nfrom witness import *\n" + textwrap.dedent(body)
    )
    return folder / "train.py"


@pytest.fixture(scope="module")
def plain_files(tmp_path_factory):
    for name in ("pandas", "pyarrow.parquet", "filelock", "safetensors.torch"):
        pytest.importorskip(name)
    return Trial(tmp_path_factory.mktemp("plain"), "files.py").end()


def test_files_are_written_once_and_read_back(plain_files, tmp_path):
    spread = Trial(tmp_path, "files.py", 3).end()
    assert (spread.job.out, spread.errors()) == (plain_files.job.out, plain_files.errors())
    assert spread.files() == plain_files.files()
    assert_agree(3, spread)
    *others, first = sorted(int(path.read_text()) for path in spread.witness.glob("*.room"))
    assert others == [0, 0] and first > 2 << 20


def on_two_machines(folder, script, *options, env=None):
    """The second starts in another folder, and so has none of the first's files."""
    meeting = ("--nodes", 2, "--rendezvous", f"127.0.0.1:{jobs.free_port()}", *options)
    env = {"PYTHONHASHSEED": "0", **(env or {})}  # the launchers are forks, and hash alike already
    first = Trial(folder / "first", script, 1, *meeting, env=env | {"HOME": str(folder / "first")})
    jobs.wait_until(first.job.listens)
    return first, Trial(folder / "second", script, 2, *meeting, env=env | {"HOME": str(folder / "second")})


def test_a_machine_with_its_own_disk_reads_what_was_written_and_keeps_nothing(plain_files, tmp_path):
    (tmp_path / "tmp").mkdir()
    machines = on_two_machines(tmp_path, "files.py", env={"TMPDIR": str(tmp_path / "tmp")})
    with machines[1].job:
        first, second = (machine.end() for machine in machines)
    assert (first.job.out, second.job.out) == (plain_files.job.out, "")
    assert first.files() == plain_files.files()
    assert sorted(second.files()) == ["out", "out/deep"]  # the script's last working directory
    assert list((tmp_path / "tmp").glob("onemesh*")) == []
    assert_agree(3, first, second)


def test_files_stay_in_the_sandbox(plain_files, tmp_path, monkeypatch):
    for name in ("work", "witness"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    with sandbox([str(tmp_path / "witness")]) as box:
        outcome = box.run_job(
            Script(str(SCRIPTS / "files.py")),
            2,
            box.folder / "changes",
            prepare=Spread().stage,
            preload=Spread().imports(),
            capture=True,
            env={"WITNESS": str(tmp_path / "witness")},
        )
    assert outcome.ok, outcome.report
    assert (box.stops, os.listdir()) == ([], [])
    assert outcome.output.startswith(plain_files.job.out)


def test_chance_clocks_input_and_children_steer_all_ranks_alike(tmp_path):
    pytest.importorskip("tqdm")
    plain, spread = Trial(tmp_path / "plain", "path.py").end(), Trial(tmp_path / "spread", "path.py", 3).end()
    assert (spread.job.out, spread.errors()) == (plain.job.out, plain.errors())
    assert spread.files() == plain.files()
    assert_agree(3, spread)


def test_a_seed_repeats_the_generators_and_the_hash_but_no_secret(tmp_path, monkeypatch):
    script = write(
        tmp_path,
        """
        import random, secrets, numpy as np
        print(random.random(), np.random.rand(), torch.rand(1), np.random.default_rng().random())
        print(secrets.token_hex(), hash("text"), sep="\\n")
        """,
    )
    env = {"PYTHONHASHSEED": "0"}
    seeded, fresh = (
        [
            Trial(tmp_path / f"{n}{options}", script, n, *options, env=env).end().job.out.splitlines()
            for n in (1, 2)
        ]
        for options in (("--seed", 7), ())
    )
    assert seeded[0][0] == seeded[1][0] and seeded[0][1] != seeded[1][1]
    assert not set(fresh[0][0].split()) & set(fresh[1][0].split())
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert [Spread(seed=seed).variables(machines) for seed, machines in ((None, 1), (None, 2), (7, 1))] == [
        {},
        {"PYTHONHASHSEED": "0"},
        {"PYTHONHASHSEED": "7"},
    ]


def test_a_signal_reaches_all_ranks_at_one_place(tmp_path):
    """The first comes to the last rank alone, and the third while the script passes no place for it."""
    script = write(
        tmp_path,
        """
        model, steps, stop = torch.nn.Linear(2, 1), 0, []
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        signal.signal(signal.SIGTERM, lambda number, frame: stop.append(steps))

        def train(stage):
            global steps
            while not stop:
                output = model(torch.ones(4, 2))
                output.sum().backward()
                optimizer.step()
                steps += 1
                open(stage, "w").close() if steps % 5 == 0 else None
            note(stop.pop())

        train("first")
        try:
            train("second")
        except KeyboardInterrupt:
            torch.save({"steps": steps, "rows": model(torch.ones(4, 2))}, "saved.pt")
            note(steps)
        try:
            open("third", "w").close()
            while True:
                pass
        finally:
            open("last words", "w").close()
        """,
    )
    trial = Trial(tmp_path / "job", script, 3)
    with trial.job as job:
        jobs.wait_until((trial.work / "first").exists)
        ranks = sorted(process.pid for process in job.processes())[-3:]
        os.kill(ranks[-1], signal.SIGTERM)
        jobs.wait_until((trial.work / "second").exists)
        for rank in ranks:
            os.kill(rank, signal.SIGINT)
        jobs.wait_until((trial.work / "third").exists)
        os.killpg(job.pid, signal.SIGINT)
        trial.end(130)
    assert_agree(3, trial)
    saved = torch.load(trial.work / "saved.pt")
    assert trial.seen()[0].splitlines()[1:] == [f"({saved['steps']},)"] and saved["rows"].shape == (4, 1)
    assert (trial.work / "last words").exists()


def test_a_collectors_callback_may_read_the_clock_on_one_rank(tmp_path):
    script = write(
        tmp_path,
        """
        import gc
        gc.callbacks.append(lambda *_: time.perf_counter())
        if PID != os.getpid():
            gc.collect()
        torch.nn.Linear(2, 1)(torch.ones(4, 2)).sum().backward()
        """,
    )
    Trial(tmp_path / "job", script, 2, "--timeout", 10).end()


def test_ranks_that_part_get_one_report_with_their_lines(tmp_path):
    script = write(
        tmp_path,
        """
        try:
            1 / (PID - os.getpid())
        except ZeroDivisionError:
            os.mkdir("one")
        else:
            os.mkdir("other")
        """,
    )
    trial = Trial(tmp_path / "job", script, 2).end(1)
    assert trial.job.err.count("the ranks are in different calls") == 1 and trial.files() == {}
    for rank, text in enumerate(('"one"', '"other"')):
        [line] = [line for line in trial.job.err.splitlines() if line.startswith(f"  rank {rank}: os.mkdir")]
        assert line.endswith(jobs.line_of(tmp_path, text))
    assert "ZeroDivisionError" in trial.job.err


def test_what_cannot_run_once_is_refused_by_name_and_waits_have_no_limit(tmp_path):
    script = write(
        tmp_path,
        """
        import multiprocessing, operator, subprocess, numpy as np
        see(fails(multiprocessing.Process(target=print).start), fails(os.fork))
        with multiprocessing.Manager() as manager, multiprocessing.Pool(1) as pool:
            see(fails(lambda: pool.apply_async(abs, [1], callback=print)))
            found = manager.list()
            pool.apply(operator.iadd, [found, [5]])
            see(list(found))
        count = multiprocessing.Value("i")
        see(fails(multiprocessing.Pool))
        subprocess.run(["fallocate", "-l", "1025M", "large"], check=True)
        see(fails(np.memmap, "large"), len(np.memmap("large", mode="r")))
        os.remove("large")
        os.system("sleep 2.5")
        os._exit(0)
        """,
    )
    trial = Trial(tmp_path / "job", script, 2, "--timeout", 1.5).end()
    assert_agree(2, trial)
    assert trial.job.out.count("UnimplementedError: under onemesh spread") == 5
    for words in (
        "`Process.start`",
        "`os.fork`",
        "apply_async",
        "\n[5]\n",
        "`Value`",
        "large has 1.0",
        " 1074790400",
    ):
        assert words in trial.job.out


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append((self.command, self.path))
            body = json.dumps({"count": len(server.requests) + 100}).encode()
            self.send_response(404 if "missing" in self.path else 200)
            for name, value in {
                "Content-Length": len(body),
                "ETag": '"1"',
                "X-Repo-Commit": "a" * 40,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_POST = do_DELETE = do_HEAD = answer

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_requests_downloads_and_trackers_happen_once(server, tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_OFFLINE", False)
    env = {"no_proxy": "*", "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": server.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
    plain = Trial(tmp_path / "plain", "services.py", args=[server.url], env=env).end()
    heard, server.requests = server.requests, []
    spread = Trial(tmp_path / "spread", "services.py", 2, args=[server.url], env=env).end()
    assert (spread.job.out, server.requests) == (plain.job.out, heard)
    assert len(spread.files()) == len(plain.files())
    assert_agree(2, spread)


def stored(trial):
    """Each file, but for those whose names have times or hashes: its numbers, where it holds any."""

    def read(path):
        if path.suffix == ".safetensors":
            return pytest.importorskip("safetensors.torch").load_file(path)
        if path.suffix == ".ckpt":
            return torch.load(path)["state_dict"]
        return torch.load(path)["state"] if path.name == "optimizer.pt" else {}

    paths = [path for path in trial.work.rglob("*") if path.is_file() and "cache" not in path.parts]
    boards = sorted(path.stat().st_size for path in paths if "tfevents" in path.name)
    return {
        str(path.relative_to(trial.work)): read(path) for path in paths if "tfevents" not in path.name
    }, boards


@thorough
@pytest.mark.parametrize(
    ("script", "n", "imports"),
    [
        ("trainer.py", 2, ("datasets", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2")),
        ("lightning_.py", 3, ("lightning",)),
    ],
)
def test_a_framework_saves_and_resumes_as_under_python(script, n, imports, tmp_path):
    for name in (*imports, "torch.utils.tensorboard"):
        pytest.importorskip(name)
    plain, spread = Trial(tmp_path / "plain", script).end(), Trial(tmp_path / "spread", script, n).end()
    assert spread.job.out == plain.job.out
    assert_agree(n, spread)
    (files, boards), (expected, expected_boards) = stored(spread), stored(plain)
    torch.testing.assert_close(files, expected, rtol=1e-6, atol=1e-9)
    assert boards == pytest.approx(expected_boards, abs=16) and len(boards) == 2
    assert spread.files().get("encoded") == plain.files().get("encoded")
