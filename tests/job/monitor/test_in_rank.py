"""Jobs under other launchers: the real torchrun and mpirun, and processes with srun's variables."""

import atexit
import contextlib
import runpy
import shutil
import sys

import jobs
import pytest
from jobs import Job, line_of

SUM = r"""run = om.Run()
os.write(1, f"{run.rank} {run.local_rank} {run.world_size} {run.sum(run.rank + 1)}\n".encode())
"""


class Step:
    """The tasks of `srun python train.py`. As with srun's default, the end of one ends no other.

    They are forked, which saves their imports, unless they are to be `real` interpreters.
    """

    def __init__(self, folder, body, n=3, ranks=None, real=False):
        jobs.write(folder, f"RANK = int(os.environ['SLURM_PROCID'])\n{body}")
        env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "localhost"}
        env |= {"SLURM_STEP_NUM_TASKS": str(n), "MASTER_PORT": str(jobs.free_port()), "HOME": str(folder)}
        how = {"command": [sys.executable, "train.py"]} if real else {"before": self._interpret}
        with contextlib.ExitStack() as stack:
            tasks = [
                stack.enter_context(
                    Job(folder, env={**env, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}, **how)
                )
                for rank in ranks or range(n)
            ]
            self.codes = [task.wait().code for task in tasks]
            jobs.wait_until(lambda: not any(task.processes() for task in tasks), 5)
        self.out, self.err = "".join(task.out for task in tasks), "".join(task.err for task in tasks)

    @staticmethod
    def _interpret():
        atexit._clear()
        try:
            runpy.run_path("train.py", run_name="__main__")
        except Exception:
            sys.excepthook(*sys.exc_info())
            sys.exit(1)
        finally:
            atexit._run_exitfuncs()
        sys.exit()


def test_tasks_of_srun_need_no_flags_and_end_in_silence(tmp_path):
    step = Step(tmp_path, SUM + "time.sleep(0.5 * RANK)", n=2, real=True)
    assert (step.codes, step.err) == ([0, 0], "")
    assert step.out == "0 0 2 3\n1 1 2 3\n"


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
    step = Step(tmp_path, f"run = om.Run(timeout={timeout})\n{fault}\nrun.barrier()")
    assert step.codes[0] and step.codes[2]
    assert step.err.count(first_line) == 1, step.err
    assert step.err.count("Traceback") == ("raise" in fault)


def test_a_task_that_ends_before_it_has_looked_at_the_verdict_fails_too(tmp_path):
    lines = [
        "import atexit, onemesh.job.monitor.in_rank",
        "if RANK: onemesh.job.monitor.in_rank.TICK = 600",
        "run = om.Run()",
        "if not RANK: atexit.register(os.mkdir, 'judged'); raise ValueError('bad row')",
        "while not os.path.exists('judged'): time.sleep(0.01)",
    ]
    step = Step(tmp_path, "\n".join(lines), n=2)
    assert step.codes == [1, 1]
    assert step.err.count("onemesh: rank 0 failed") == step.err.count("ValueError: bad row") == 1


def test_tasks_end_when_rank_0_and_its_store_are_killed(tmp_path):
    step = Step(
        tmp_path, "run = om.Run()\nif RANK == 0: time.sleep(0.3); os.kill(os.getpid(), 9)\nrun.barrier()"
    )
    assert step.codes == [-9, 1, 1]
    assert step.err.count("onemesh: ") == step.err.count("lost rank 0 or the job's store") == 1
    assert "Traceback" not in step.err


def test_a_task_that_never_comes_is_named(tmp_path):
    step = Step(tmp_path, "om.Run(timeout=2)", ranks=(0, 2))
    assert step.codes == [1, 1]
    assert "HangError: rank 1 of 3 did not reach om.Run() within 2 s" in step.err


def test_the_rank_with_another_version_is_named(tmp_path):
    step = Step(tmp_path, "if RANK == 1: torch.__version__ = '2.11.0'\nom.Run()")
    assert step.codes == [1, 1, 1]
    assert step.err.count("torch is 2.11.0 on") == 1
    assert "(rank 1) and" in step.err


def test_under_torchrun_an_error_is_reported_once_and_a_restart_finds_fresh_keys(tmp_path):
    jobs.write(
        tmp_path, SUM + "run.barrier()\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1', 'flaky'\n"
    )
    options = ["--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}", "--max-restarts=1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *options, "train.py"]
    with Job(tmp_path, command=command, env={"HOME": str(tmp_path)}) as job:
        assert job.wait().code == 0, job.err
    assert sorted(job.out.splitlines()) == ["0 0 2 3"] * 2 + ["1 1 2 3"] * 2
    assert job.err.count(f"onemesh: ranks 0-1 failed at {line_of(tmp_path, 'flaky')}") == 1
    assert job.err.count("AssertionError: flaky") == 1


def test_a_script_with_a_group_of_its_own_is_watched_too(tmp_path):
    start = f"dist.init_process_group('gloo', 'file://{tmp_path}/meet', rank=RANK, world_size=2)\n"
    step = Step(tmp_path, start + SUM + "dist.destroy_process_group()", n=2)
    assert (step.codes, step.out, step.err) == ([0, 0], "0 0 2 3\n1 1 2 3\n", "")
    (tmp_path / "meet").unlink(missing_ok=True)
    step = Step(tmp_path, start + "run = om.Run()\nif RANK: run.sum(1)\nrun.barrier()", n=2)
    assert step.err.count("onemesh: the ranks are in different calls") == 1


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun on PATH")
def test_a_real_mpirun_job_needs_no_flags(tmp_path):
    jobs.write(tmp_path, SUM + "run.barrier()\nif run.rank == 1: raise ValueError('bad row')\nrun.barrier()")
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", "localhost:2"]
    command = ["mpirun", *options, "-n", "2", sys.executable, "train.py"]
    with Job(tmp_path, command=command, env={"HOME": str(tmp_path)}) as job:
        assert job.wait().code == 1
    assert sorted(job.out.splitlines()) == ["0 0 2 3", "1 1 2 3"]
    assert job.err.startswith(f"onemesh: rank 1 failed at {line_of(tmp_path, 'bad row')}")
    assert job.err.count("Traceback") == 1


LARGE = "from onemesh.job.monitor import in_rank; in_rank._FEW, in_rank._UNEASY = 0, 0.5\nrun = om.Run()\n"


def test_in_a_large_job_statuses_are_read_only_when_a_rank_does_not_get_on(tmp_path):
    body = """
reviews, real = [], in_rank.Diagnosis.review
in_rank.Diagnosis.review = lambda *args: reviews.append(1) or real(*args)
in_rank._UNEASY, end = 600, time.monotonic() + 1
while run.sum(time.monotonic() < end): pass
print(len(reviews), flush=True)
in_rank._UNEASY = 0.5
run.sum(1) if RANK == 1 else run.barrier()
"""
    step = Step(tmp_path, LARGE.replace("0.5", "600") + body)
    assert (step.codes, step.out) == ([1, 1, 1], "0\n0\n0\n")
    assert step.err.startswith("onemesh: the ranks are in different calls")
    assert Step(tmp_path, LARGE).codes == [0, 0, 0]


def test_a_rank_that_fails_under_hydra_is_reported_and_no_thread_keeps_it(tmp_path):
    body = """
import hydra, threading
from onemesh.job.monitor import in_rank
in_rank._KEPT = 0.5
@hydra.main(version_base=None)
def main(config):
    run = om.Run()
    threading.Thread(target=threading.Event().wait).start()
    if RANK: raise ValueError("boom")
    run.barrier()
main()
"""
    step = Step(tmp_path, body, n=2, real=True)
    assert step.codes == [1, 1]
    assert step.err.startswith(f"onemesh: rank 1 failed at {line_of(tmp_path, 'boom')}")
