"""`rehearse`, `check` and `fit` leave a real run's folder as it was."""

import os
import signal
import sqlite3
import subprocess
import sys

import pytest
import torch
from jobs import Job, wait_until, write

import onemesh as om
import onemesh.tools.check.probe
import onemesh.tools.fit.dry_run  # each command is forked from this process
from onemesh.tools.sandbox import landlock

needs_landlock = pytest.mark.skipif(landlock.version() < 3, reason="needs Linux 6.2 with Landlock")
COMMANDS = {
    "rehearse": ["rehearse", "-n", 2],
    "check": ["check", "-n", 2, "--devices", "cpu", "--steps", 2],
    "fit": ["fit", "-n", 2],
}
TRAIN = """
import ctypes, io, pathlib, shutil, sqlite3, subprocess
import numpy as np, safetensors.numpy, safetensors.torch
run = om.Run(seed=0)
model = run.model(torch.nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), 0.1)
data = run.loader(torch.randn(15, 4), 5)
# before
for step, x in data.steps(3):
    opt.zero_grad()
    loss = run.backward(model(x).square().mean())
    opt.step()
    # after a step
"""
SAVES = """
    log(step, loss=loss)
    run.save("out/checkpoints", {"model": model}, keep=2)
    run.save_weights(model, "out/weights.safetensors")
"""
REDIRECTED = """
log = run.logger("out/log", to="tensorboard")
if RANK == 0:
    os.symlink(os.path.abspath("out/first"), "latest")
    torch.save({"a": 1}, "latest/model.pt")
    os.link("out/hard", "twin")
    open("twin", "w").close()
    safetensors.torch.save_file(model.state_dict(), "out/torch")
    assert safetensors.torch.load_file("out/torch")["weight"].shape == (1, 4)
    safetensors.numpy.save_file({"a": np.ones(1)}, "out/numpy")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "out/export.pt2")
    if hasattr(torch.jit, "load"):
        torch.jit.save(torch.jit.script(torch.nn.ReLU()), "out/jit")
    with sqlite3.connect("file:out/runs.db?mode=rw", uri=True) as database:
        database.execute("delete from runs")
    folder = os.open("out", os.O_RDONLY)
    os.unlink("unlinked", dir_fd=folder)
    os.rename("renamed", "replaced", src_dir_fd=folder, dst_dir_fd=folder)
    os.chmod(folder, 0o700), os.chmod("out/mode", 0o600), os.utime("out/mode", (0, 0))
    os.fchmod(os.open("out/hard", os.O_RDONLY), 0o600), os.truncate("out/cut", 1)
    with open("out/log/metrics.jsonl", "a") as file:
        file.write("{}\\n")
    os.rename("out/first", "out/second")
    shutil.rmtree("out/tree")
    subprocess.run([sys.executable, "-c", "open('out/child', 'w').write('from a child')"], check=True)
run.barrier()
assert torch.load("out/second/model.pt") == {"a": 1} and open("out/child").read() == "from a child"
assert open("out/replaced").read() == "renamed" and open("out/hard").read() == ""
assert not {"first", "tree", "unlinked", "renamed"} & set(os.listdir("out"))
"""
STOPPED = """
libc = ctypes.CDLL(None)
assert libc.unlink(b"out/mode") == libc.truncate(b"out/cut", 0) == libc.rename(b"out", b"gone") == -1
assert os.system("rm -r out/checkpoints 2>/dev/null") and os.system("echo junk > out/child")
try:
    io.FileIO("out/numpy", "w")
except PermissionError:
    pass
"""


@pytest.fixture
def work(tmp_path):
    """A folder with a real run's checkpoints and logs."""
    (out := tmp_path / "work/out").mkdir(parents=True)
    with om.Run() as run:
        model, log = run.model(torch.nn.Linear(4, 1)), run.logger(out / "log")
        for step in range(3):
            log(step, loss=1.0)
            run.save(out / "checkpoints", {"model": model}, keep=2)
        run.save_weights(model, out / "weights.safetensors")
    for name in ("first/model.pt", "tree/deep/leaf"):
        (out / name).parent.mkdir(parents=True)
        (out / name).write_text(name)
    for name in "hard torch numpy export.pt2 jit unlinked renamed replaced mode cut child".split():  # noqa: SIM905
        (out / name).write_text(name)
    with sqlite3.connect(out / "runs.db") as database:
        database.executescript("create table runs (name); insert into runs values ('real')")
    database.close()
    return out.parent


def script(work, before="", after=""):
    write(work, TRAIN.replace("# before", before).replace("    # after a step", after))


def command(work, name, *options, before=None):
    """The output goes beside `work`, and not into it."""

    def start():
        os.chdir(work)
        if before:
            before()

    with Job(work.parent, *COMMANDS[name], *options, "train.py", before=start) as job:
        return job.wait()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_script_that_changes_files_in_every_way_changes_none(work, hashes, name):
    pytest.importorskip("torch.utils.tensorboard")
    script(work, REDIRECTED + STOPPED * (landlock.version() >= 3), SAVES)
    before = hashes(work)
    job = command(work, name)
    assert job.code == 0, job.out + job.err
    assert hashes(work) == before
    assert landlock.version() < 3 or "another program from out/child" in " ".join((job.out + job.err).split())


def test_a_rehearsal_resumes_beside_the_real_job_and_keeps_its_checkpoints(work, hashes):
    kept = '    assert len([n for n in os.listdir("out/checkpoints") if n[0] != "."]) == 2\n'
    script(
        work,
        'log = run.logger("out/log")\nassert run.resume("out/checkpoints", {"model": model})',
        SAVES + kept,
    )
    with om.Run() as run:
        run.save(work / "out/checkpoints", {"model": torch.nn.Linear(4, 1)})  # it holds the folder now
        before = hashes(work)
        job = command(work, "rehearse")
        assert job.code == 0, job.err
        assert hashes(work) == before


def test_a_check_resumes_from_none_of_the_users_checkpoints_even_with_write(work, hashes):
    saves = '    run.save("out/checkpoints", state, keep=1)\n    run.load("out/checkpoints", state)\n'
    script(work, 'state = {"model": model, "data": data}\nrun.resume("out/checkpoints", state)', saves)
    before = hashes(work / "out")
    job = command(work, "check", "--write", "out", "--steps", 3)
    assert job.code == 0 and "resuming on 2 ranks after step 1" in job.err, job.out + job.err
    assert hashes(work / "out") == before


@needs_landlock
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("rehearse", "RANK or subprocess.run(['cp', 'train.py', 'out/copy'], check=True)"),
        ("check", "RANK or subprocess.run(['cp', 'train.py', 'out/copy'], check=True, capture_output=True)"),
        ("fit", "io.FileIO('out/copy', 'w')"),
    ],
)
def test_a_stop_names_its_path_and_its_cure_works(work, name, line):
    script(work, line)
    job = command(work, name)
    assert job.code == 2 and not (work / "out/copy").exists()
    assert "another program from out/copy" in job.err and "`--write out`" in job.err
    assert command(work, name, "--write", "out").code == 0 and (work / "out/copy").exists()


def test_a_program_that_cannot_see_a_new_folder_is_a_limit_but_a_missing_file_a_fault(work):
    script(
        work, "os.makedirs('new', exist_ok=True)\nsubprocess.run('echo > new/file', shell=True, check=True)"
    )
    job = command(work, "rehearse")
    assert job.code == 2 and "another program from new/file" in job.err
    script(work, "os.makedirs('new', exist_ok=True)\nopen('new/written')")
    job = command(work, "rehearse")
    assert job.code == 1 and "the sandbox" not in job.err and job.err.count("File ") <= 3, job.err


@pytest.mark.parametrize("name", COMMANDS)
def test_without_landlock_a_command_says_so_first(work, name):
    write(work, "print('started', file=sys.stderr); sys.exit(3)")
    job = command(work, name, before=lambda: setattr(landlock, "version", lambda: 0))
    assert job.err.startswith("onemesh: this kernel has no Landlock") and "started" in job.err


def test_a_fit_writes_no_tensor_without_values_for_real(work):
    before = "torch.save(torch.arange(3), 'out/tokens.pt')"
    script(
        work,
        before,
        "    torch.save(model.state_dict(), 'out/draft')\n    os.replace('out/draft', 'out/hard')",
    )
    assert command(work, "fit", "--write", "out").code == 0
    assert torch.load(work / "out/tokens.pt").tolist() == [0, 1, 2]
    assert (work / "out/hard").read_text() == "hard" and not (work / "out/draft").exists()
    script(work, "torch.save(model.state_dict(), open('out/new.pt', 'wb'))")
    job = command(work, "fit", "--write", "out")
    assert job.code == 2 and "saves tensors without values to" in job.err


@pytest.mark.parametrize("name", ["check", "rehearse"])
def test_a_command_that_is_interrupted_has_not_passed(tmp_path, name):
    body = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    open("started/file", "w").close()
    for _ in range(600): time.sleep(0.1)
    """
    write(tmp_path, body)
    with Job(tmp_path, *COMMANDS[name], "--write", "started", "train.py") as job:
        wait_until((tmp_path / "started/file").exists)
        os.kill(job.pid, signal.SIGTERM)
        assert job.wait().code >= 128


BAD = [
    ("check", ["-n", 65], "2<=x<=64"),
    ("check", ["--steps", 10_001], "1<=x<=10000"),
    ("check", ["--mesh", "shard=" + "9" * 5000], "may have 4096 characters"),
    ("rehearse", ["-n", 10**6, "--gpus", 2], "1<=x<=64"),
    ("rehearse", ["--timeout", "nan"], "positive number"),
    ("rehearse", ["--json", "train.py/findings.json"], "cannot write"),
    ("rehearse", ["--json", "x" * 300], "255 bytes"),
    ("rehearse", ["--write", "train.py"], "is no folder"),
    ("rehearse", ["--write", ""], "empty"),
    ("rehearse", ["--write", "out"] * 65, "64 times"),
    ("fit", ["--timeout", "1e300"], "0<x<=1000000"),
    ("fit", ["--steps", 10**9], "1<=x<=10000"),
    ("fit", ["--gpu", "h" * 100_000], "may have 4096 characters"),
    ("fit", ["large.py"], "64 MiB"),
    ("fit", ["pipe"], "a pipe or a device"),
]


def test_input_past_a_limit_is_refused_before_the_script_runs(tmp_path):
    (work := tmp_path / "work").mkdir()
    write(work, "om.Run(); print('started')")
    os.mkfifo(work / "pipe")
    with open(work / "large.py", "wb") as file:
        file.truncate((64 << 20) + 1)
    for name, options, words in BAD:
        job = command(work, name, *options)
        assert (job.code, job.out) == (2, "") and words in job.err and len(job.err) < 1000, job.err
    with Job(work, "check", "--devices", "cpu", "--mesh", "shard=100", "train.py") as job:
        assert job.wait().code == 2 and "at most 64 ranks" in job.err


def test_virtual_gpus_in_a_test_are_no_sandbox(tmp_path, virtual_gpus):
    torch.save(torch.ones(1).cuda(), tmp_path / "mine.pt")
    subprocess.run([sys.executable, "-c", f"open({str(tmp_path / 'child')!r}, 'w')"], check=True)
    assert subprocess.run(["ls", tmp_path], capture_output=True).stdout.split() == [b"child", b"mine.pt"]
