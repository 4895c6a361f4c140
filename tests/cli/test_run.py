import json
import os
import signal
import socket
import subprocess
import sys

import jobs
import pytest
from jobs import Job, run

import onemesh as om
from onemesh.job.launcher import Script, resources, run_job

AS_UNDER_PYTHON = """
import atexit, gzip, json, pickle, threading
import neighbour
class Point: pass
print(json.dumps([
    __name__, __file__, sys.argv, sys.path[0], __package__, __spec__ and __spec__.name, sys.stdin.read(),
    type(pickle.loads(pickle.dumps(Point()))) is Point,
    [str(signal.getsignal(signal.Signals[f"SIG{name}"])) for name in ("INT", "TERM", "CHLD", "PIPE")],
    sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
]))
threading.Timer(0.1, print, ["thread"]).start()
atexit.register(print, "atexit")
left_open, packed = open("left", "w"), gzip.open("packed.gz", "wt")
left_open.write("kept"); packed.write("kept")
"""


@pytest.mark.parametrize("target", [["tools/train.py"], ["-m", "tools.train"]], ids=["script", "module"])
def test_a_script_sees_what_it_would_under_python(tmp_path, target):
    (tmp_path / "tools").mkdir()
    (tmp_path / ("neighbour.py" if "-m" in target else "tools/neighbour.py")).touch()
    (tmp_path / "tools/train.py").write_text(f"import sys, signal\n{AS_UNDER_PYTHON}")
    (tmp_path / "typed").write_text("typed")
    arguments = [*target, "-n", "5", "--help", "--", "two words"]
    usual = subprocess.run(
        [sys.executable, *arguments],
        cwd=tmp_path,
        input="typed",
        capture_output=True,
        text=True,
        check=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` leaves it ignored
    )
    (tmp_path / "left").unlink()
    (tmp_path / "packed.gz").unlink()
    with Job(tmp_path, "run", *arguments, before=lambda: os.dup2(os.open("typed", os.O_RDONLY), 0)) as job:
        assert (job.wait().code, job.err) == (0, "")
    assert job.out == usual.stdout
    assert (tmp_path / "left").read_text() == "kept"
    assert subprocess.check_output(["gzip", "-dc", tmp_path / "packed.gz"]) == b"kept"


def test_a_plain_distributed_script_gets_torchruns_variables(tmp_path):
    script = """
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(RANK + 1))
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
        print(*(os.environ[name] for name in names), total.item())
        print(om.Run().sum(1), file=sys.stderr)
        dist.destroy_process_group()
    """
    job = run(tmp_path, script, n=3)
    assert (job.code, job.err) == (0, "3\n" * 3)
    assert sorted(job.out.splitlines()) == [f"{rank} {rank} 3 3 6" for rank in range(3)]


def test_a_script_that_fixes_a_taken_port_runs_and_can_make_its_group_again(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        script = f"""
            os.environ["MASTER_PORT"] = "{port}"
            for method in ("env://", "tcp://127.0.0.1:{port}", None):
                time.sleep(0.1 * RANK)
                if method: dist.init_process_group("gloo", method, rank=RANK, world_size=2)
                print(om.Run().sum(1))
                dist.destroy_process_group()
        """
        job = run(tmp_path, script)
    assert (job.code, job.out, job.err) == (0, "2\n" * 6, "")


def test_a_launcher_in_each_task_of_srun_is_warned_of(tmp_path):
    env = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8"}
    job = run(tmp_path, "om.Run().print('ran')", env=env)
    assert (job.code, job.out) == (0, "ran\n")
    assert "each of srun's 8 tasks starts a job of its own" in job.err


def test_ranks_share_the_cores_unless_the_user_has_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 7)
    script = "print(torch.get_num_threads(), os.environ['OMP_NUM_THREADS'])"
    assert run(tmp_path, script).out == "1 1\n" * 2
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert run(tmp_path, script).out == "3 3\n" * 2


DDP_OUTLIVES_ITS_GROUP = """
for _ in range(2):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    model(torch.ones(2)).sum().backward()
    time.sleep(0.3 * RANK)  # so gloo's thread on rank 0 is the last to hold this tensor
    dist.all_reduce(torch.ones(1), async_op=True)
    dist.destroy_process_group()
    del model
    __import__("gc").collect()
    time.sleep(0.6)
"""


def test_ddp_that_outlives_its_group_does_not_keep_a_rank_from_ending(tmp_path):
    job = run(tmp_path, DDP_OUTLIVES_ITS_GROUP, "--timeout", 20)
    assert (job.code, job.err) == (0, "")


def test_the_installed_command_runs_a_job_whose_ranks_import_and_patch_torch_themselves(tmp_path):
    start, end = "import sys\nprint('torch' in sys.modules)\n", "print(om.Run().sum(1))"
    (tmp_path / "train.py").write_text(start + jobs.HEADER + DDP_OUTLIVES_ITS_GROUP + end)
    command = [sys.executable, "-m", "onemesh", "run", "-n", "2", "--timeout", "20", "train.py"]
    with Job(tmp_path, command=command, env={"ONEMESH_START": "spawn"}) as job:
        assert (job.wait().code, job.err) == (0, "")
        assert sorted(job.out.split()) == ["2", "2", "False", "False"]


def test_a_syntax_error_is_reported_once(tmp_path):
    job = run(tmp_path, "def broken(:\n    pass")
    assert job.err.startswith("onemesh: ranks 0-1 failed at train.py:4")
    assert job.err.count("SyntaxError") == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("trian.py", "NotFoundError: there is no script trian.py\nhint: did you mean train.py?"),
        ("python train.py", "leave out `python`"),
        ("-m nowhere.train", "NotFoundError: there is no module 'nowhere.train'"),
        ("-m train.py", "without `.py`"),
        (".", "a folder without __main__.py"),
        ("-n 2", "there is nothing to run"),
        ("-n 0 train.py", "the number of ranks must be a whole number, 1 or more, but is 0"),
        ("--restarts -1 train.py", "restarts must be"),
        ("--timeout 0 train.py", "timeout must be a positive number"),
        ("--timeout nan train.py", "timeout must be a positive number"),
        ("--devices 0,x train.py", "--devices takes GPU numbers"),
        ("--devices 0,2 train.py", "--devices names GPU 2, but this machine shows 2 GPUs"),
        ("-n 4 train.py", "UnavailableError: 4 ranks need 4 GPUs, but this machine shows 2 GPUs"),
        ("-n 2 --devices 1 train.py", "2 ranks need 2 GPUs, but --devices names 1 GPU"),
        ("--nodes 2 train.py", "needs a place to meet"),
        ("--nodes 3:2 --rendezvous 127.0.0.1:1 train.py", "1 <= MIN <= MAX"),
        ("--nodes two train.py", "--nodes takes K or MIN:MAX"),
        ("--nodes 2 --rendezvous 127.0.0.1 train.py", "--rendezvous must be HOST:PORT"),
        ("-n 1025 train.py", "the number of ranks must be at most 1024"),
        ("--timeout 1e300 train.py", "at most 1000000000"),
        ("--nodes 999999 --rendezvous 127.0.0.1:1 train.py", "MAX <= 131072"),
        (f"--nodes {'9' * 5000} train.py", "--nodes takes K or MIN:MAX"),
        (f"--nodes 2 --rendezvous {'a' * 300}:1 train.py", "at most 253 characters"),
        (f"--devices {'0,' * 2000} train.py", "--devices may name 1024 GPUs"),
        (f"--devices {'9' * 5000} train.py", "a GPU in --devices must be at most"),
        (f"--mesh shard={'9' * 5000} train.py", "a mesh may have 256 characters"),
        ("--mesh shard=9999999 train.py", "must be at most 1048576"),
        ("large.py", "a script may have 64 MiB"),
        ("pipe.py", "is a pipe or a device"),
        ("a" * 5000, "may have 4096 characters"),
        ("ONEMESH_SECRET=hunter2 train.py", "must have 16 to 4096 characters, but has 7"),
        ("ONEMESH_SHARED_BACKEND=glue train.py", "must be gloo or nccl"),
        ("OMP_NUM_THREADS=99999999999 train.py", "OMP_NUM_THREADS must be at most"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_gets_one_error_before_any_work(tmp_path, monkeypatch, arguments, said):
    monkeypatch.setattr(resources, "count_gpus", lambda: 2)
    jobs.write(tmp_path, "print('ran')")
    os.mkfifo(tmp_path / "pipe.py")
    os.truncate(jobs.write(tmp_path, "", "large.py"), 65 << 20)
    words = arguments.split()
    env = dict([words.pop(0).split("=")]) if "=" in words[0] else {}
    with Job(tmp_path, "run", *words, env=env) as job:
        assert (job.wait().code, job.out) == (2, "")
        assert job.err.startswith("onemesh: ")
        assert said in job.err
        assert len(job.err.splitlines()) <= 2 and len(job.err) < 400


def test_devices_are_chosen_among_those_that_a_scheduler_shows(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert resources.choose_devices(None, None, 4) == (4, {})
    assert resources.choose_devices(None, None, 0) == (1, {})
    assert resources.choose_devices(None, "3, 1", 4) == (2, {"CUDA_VISIBLE_DEVICES": "3,1"})
    assert resources.choose_devices(8, "CPU", 4) == (8, {"CUDA_VISIBLE_DEVICES": ""})
    shared = {"CUDA_VISIBLE_DEVICES": "3,1", "ONEMESH_SHARED_GPUS": "0,0,1"}
    assert resources.choose_devices(None, "3,3,1", 4) == (3, shared)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-a1,7")
    assert resources.choose_devices(1, "1,2", 3) == (1, {"CUDA_VISIBLE_DEVICES": "GPU-a1,7"})


def test_run_job_prepares_each_rank_and_captures_its_output(tmp_path):
    path = jobs.write(tmp_path, "print(os.environ['GREETING'], sys.seen); assert RANK == 0")
    outcome = run_job(
        Script(str(path)),
        2,
        prepare=lambda: setattr(sys, "seen", "prepared"),
        env={"GREETING": "hello"},
        capture=True,
    )
    assert (outcome.ok, outcome.code, outcome.rank) == (False, 1, 1)
    assert outcome.output == "hello prepared\n" * 2
    assert "AssertionError" in outcome.report
    with pytest.raises(om.NotFoundError):
        Script(str(tmp_path / "missing.py"))


def test_help_imports_no_torch():
    code = "import sys; from onemesh.cli import main\ntry: main()\nfinally: print('torch' in sys.modules)"
    shown = subprocess.check_output([sys.executable, "-c", code, "run", "--help"], text=True)
    assert "--rendezvous" in shown
    assert shown.endswith("False\n")


@pytest.mark.gpu(2)
def test_each_rank_gets_its_chosen_gpu(tmp_path):
    script = """
        run = om.Run()
        run.print(__import__("json").dumps([torch.cuda.device_count(), run.gather([str(run.device)])]))
    """
    jobs.write(tmp_path, script)
    command = [sys.executable, "-m", "onemesh", "run", "--devices", "1,0", "train.py"]
    with Job(tmp_path, command=command) as job:
        assert json.loads(job.wait().out) == [2, ["cuda:0", "cuda:1"]]
