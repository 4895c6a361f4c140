"""Jobs under other launchers: the real torchrun and mpirun, and processes with the variables of srun's tasks."""

import shutil
import sys

import jobs
import pytest
from jobs import Job, line_of

SUM = "run = om.Run()\nos.write(1, f'{run.rank} {run.local_rank} {run.world_size} {run.sum(run.rank + 1)}\\n'.encode())\n"
# One interpreter forks the tasks, which saves their imports. Each then ends as `python train.py` does.
SRUN = """
import os, runpy, sys
import torch, onemesh.run
n, pids = int(sys.argv[1]), []
for rank in map(int, sys.argv[2:] or range(n)):
    if (pid := os.fork()) == 0:
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS=str(n))
        break
    pids.append(pid)
else:
    for _ in pids:
        pid, status = os.waitpid(-1, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            print("stopped", flush=True)
        else:
            print("status", os.waitstatus_to_exitcode(status), flush=True)
    os._exit(0)
runpy.run_path("train.py", run_name="__main__")
"""


def srun(folder, body, n=3, ranks=()):
    """Start a step's tasks. As with srun's default, the end of one ends no other."""
    jobs.write(folder, f"RANK = int(os.environ['SLURM_PROCID'])\n{body}")
    env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "localhost"}
    env["MASTER_PORT"] = str(jobs.free_port())
    return Job(folder, command=[sys.executable, "-c", SRUN, str(n), *map(str, ranks)], env=env)


def statuses(job):
    return sorted(int(line.split()[1]) for line in job.wait().out.splitlines() if line.startswith("status"))


def test_tasks_of_srun_need_no_flags_and_end_in_silence(tmp_path):
    with srun(tmp_path, SUM + "time.sleep(0.5 * RANK)") as job:
        assert (statuses(job), job.err) == ([0, 0, 0], "")
    assert sorted(job.out.splitlines())[:3] == ["0 0 3 6", "1 1 3 6", "2 2 3 6"]


@pytest.mark.parametrize(
    ("fault", "first_line"),
    [
        ("raise ValueError(f'bad row on {RANK}')", "onemesh: ranks 0-2 failed at train.py:6"),
        ("if RANK == 1: raise ValueError('bad row')", "onemesh: rank 1 failed at train.py:6"),
        ("if RANK == 0: run.sum(1)", "onemesh: the ranks are in different calls"),
        ("if RANK == 0: sys.exit()", "onemesh: rank 0 ended while others wait"),
        ("if RANK == 2: os.kill(os.getpid(), 9)", "onemesh: rank 2 stopped answering"),
        ("if RANK == 1: time.sleep(600)", "onemesh: no rank has done anything for"),
        ("if RANK == 1: os.kill(os.getpid(), signal.SIGSTOP)", "onemesh: rank 1 stopped running"),
    ],
    ids=["all fail", "one fails", "mismatch", "early exit", "killed", "stall", "stopped"],
)
def test_tasks_of_srun_give_one_report_and_all_end(tmp_path, fault, first_line):
    timeout = 2 if "sleep" in fault else 3600
    with srun(tmp_path, f"run = om.Run(timeout={timeout})\n{fault}\nrun.barrier()") as job:
        assert statuses(job).count(0) <= ("sys.exit" in fault)
        assert job.err.startswith(first_line)
        assert job.err.count(first_line) == 1
        assert job.err.count("Traceback") == ("raise" in fault)
        jobs.wait_until(lambda: not job.processes(), 5)


def test_tasks_end_when_rank_0_and_its_store_are_killed(tmp_path):
    with srun(tmp_path, "run = om.Run()\nif RANK == 0: time.sleep(0.3); os.kill(os.getpid(), 9)\nrun.barrier()") as job:
        assert statuses(job) == [-9, 1, 1]
        assert job.err.count("onemesh: ") == job.err.count("lost rank 0 or the job's store") == 1
        assert "Traceback" not in job.err


def test_a_task_that_never_comes_is_named(tmp_path):
    with srun(tmp_path, "om.Run(timeout=2)", ranks=(0, 2)) as job:
        assert statuses(job) == [1, 1]
        assert "HangError: rank 1 of 3 did not reach om.Run() within 2 s" in job.err


def test_the_rank_with_another_version_is_named(tmp_path):
    with srun(tmp_path, "if RANK == 1: torch.__version__ = '2.11.0'\nom.Run()") as job:
        assert statuses(job) == [1, 1, 1]
        assert job.err.count("torch is 2.11.0 on") == 1
        assert "(rank 1) and" in job.err


def test_under_torchrun_an_error_is_reported_once_and_a_restart_finds_fresh_keys(tmp_path):
    jobs.write(tmp_path, SUM + "run.barrier()\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1', 'flaky'\n")
    options = ["--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}", "--max-restarts=1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options, "train.py"]
    with Job(tmp_path, command=command) as job:
        assert job.wait().code == 0, job.err
    assert sorted(job.out.splitlines()) == ["0 0 2 3"] * 2 + ["1 1 2 3"] * 2
    assert job.err.count(f"onemesh: ranks 0-1 failed at {line_of(tmp_path, 'flaky')}") == 1
    assert job.err.count("AssertionError: flaky") == 1


def test_a_script_with_a_group_of_its_own_is_watched_too(tmp_path):
    start = "dist.init_process_group('gloo', init_method='file://' + os.path.abspath('meet'), rank=RANK, world_size=2)\n"
    with srun(tmp_path, start + SUM + "dist.destroy_process_group()", n=2) as job:
        assert (statuses(job), job.err) == ([0, 0], "")
        assert "1 1 2 3" in job.out


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun on PATH")
def test_a_real_mpirun_job_needs_no_flags(tmp_path):
    jobs.write(tmp_path, SUM + "run.barrier()\nif run.rank == 1: raise ValueError('bad row')\nrun.barrier()")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", "localhost:2"]
    with Job(tmp_path, command=["mpirun", *options, "-n", "2", sys.executable, "train.py"]) as job:
        assert job.wait().code == 1
    assert sorted(job.out.splitlines()) == ["0 0 2 3", "1 1 2 3"]
    assert job.err.startswith(f"onemesh: rank 1 failed at {line_of(tmp_path, 'bad row')}")
    assert job.err.count("Traceback") == 1
