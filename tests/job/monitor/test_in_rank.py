"""Jobs under other launchers: the real torchrun and mpirun, and processes with srun's variables."""

import atexit
import runpy
import shutil
import sys
import types

import jobs
import pytest
from jobs import Job, line_of

SUM = r"""run = om.Run()
os.write(1, f"{run.rank} {run.local_rank} {run.world_size} {run.sum(run.rank + 1)}\n".encode())
"""


class Step:
    """The tasks of `srun python train.py`. As with srun's default, the end of one ends no other.

    They are forked, which saves their imports, but for the ranks that are to be `real` interpreters.
    """

    def __init__(self, body, n=3, ranks=None, real=()):
        self.body, self.n, self.ranks, self.real = body, n, ranks or range(n), real

    def start(self, folder):
        jobs.write(folder, f"RANK = int(os.environ['SLURM_PROCID'])\n{self.body}")
        env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "localhost"}
        env |= {
            "SLURM_STEP_NUM_TASKS": str(self.n),
            "MASTER_PORT": str(jobs.free_port()),
            "HOME": str(folder),
        }
        for rank in self.ranks:
            how = (
                {"command": [sys.executable, "train.py"]}
                if rank in self.real
                else {"before": self._interpret}
            )
            yield Job(folder, env={**env, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}, **how)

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


def srun(body, **how):
    return pytest.mark.parametrize("case", [Step(body, **how)], ids=["srun"])


@pytest.fixture
def step(ended):
    jobs.wait_until(lambda: not any(task.processes() for task in ended), 5)
    out, err = "".join(task.out for task in ended), "".join(task.err for task in ended)
    return types.SimpleNamespace(
        codes=[task.code for task in ended], out=out, err=err, folder=ended[0].folder
    )


@srun(SUM + "time.sleep(0.5 * RANK)", n=2, real=(0, 1))
def test_tasks_of_srun_need_no_flags_and_end_in_silence(step):
    assert (step.codes, step.err) == ([0, 0], "")
    assert step.out == "0 0 2 3\n1 1 2 3\n"


def with_fault(fault, timeout=3600):
    return Step(f"run = om.Run(timeout={timeout})\n{fault}\nrun.barrier()")


@pytest.mark.parametrize(
    ("case", "first_line"),
    [
        (with_fault("raise ValueError(f'bad row on {RANK}')"), "onemesh: ranks 0-2 failed at train.py:6"),
        (with_fault("if RANK == 1: raise ValueError('bad row')"), "onemesh: rank 1 failed at train.py:6"),
        (with_fault("if RANK == 0: run.sum(1)"), "onemesh: the ranks are in different calls"),
        (with_fault("if RANK == 0: sys.exit()"), "onemesh: rank 0 ended while others wait"),
        (with_fault("if RANK == 2: os.kill(os.getpid(), 9)"), "onemesh: rank 2 stopped answering"),
        (with_fault("if RANK == 1: time.sleep(600)", 2), "onemesh: no rank has done anything for"),
        (with_fault("if RANK == 1: os.kill(os.getpid(), signal.SIGSTOP)"), "onemesh: rank 1 stopped running"),
    ],
    ids=["all fail", "one fails", "mismatch", "early exit", "killed", "stall", "stopped"],
)
def test_tasks_of_srun_give_one_report_and_all_end(step, case, first_line):
    assert step.codes[0] and step.codes[2]
    assert step.err.count(first_line) == 1, step.err
    assert step.err.count("Traceback") == ("raise" in case.body)


SLOW_TO_LOOK = """\
import atexit, onemesh.job.monitor.in_rank
if RANK: onemesh.job.monitor.in_rank.TICK = 600
run = om.Run()
if not RANK: atexit.register(os.mkdir, 'judged'); raise ValueError('bad row')
while not os.path.exists('judged'): time.sleep(0.01)
"""


@srun(SLOW_TO_LOOK, n=2)
def test_a_task_that_ends_before_it_has_looked_at_the_verdict_fails_too(step):
    assert step.codes == [1, 1]
    assert step.err.count("onemesh: rank 0 failed") == step.err.count("ValueError: bad row") == 1


@srun("run = om.Run()\nif RANK == 0: time.sleep(0.3); os.kill(os.getpid(), 9)\nrun.barrier()")
def test_tasks_end_when_rank_0_and_its_store_are_killed(step):
    assert step.codes == [-9, 1, 1]
    assert step.err.count("onemesh: ") == step.err.count("lost rank 0 or the job's store") == 1
    assert "Traceback" not in step.err


@srun("om.Run(timeout=2)", ranks=(0, 2))
def test_a_task_that_never_comes_is_named(step):
    assert step.codes == [1, 1]
    assert "HangError: rank 1 of 3 did not reach om.Run() within 2 s" in step.err


@srun("if RANK == 1: torch.__version__ = '2.11.0'\nom.Run()")
def test_the_rank_with_another_version_is_named(step):
    assert step.codes == [1, 1, 1]
    assert step.err.count("torch is 2.11.0 on") == 1
    assert "(rank 1) and" in step.err


def test_under_torchrun_an_error_is_reported_once_and_a_restart_finds_fresh_keys(tmp_path):
    jobs.write(
        tmp_path, SUM + "run.barrier()\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1', 'flaky'\n"
    )
    options = ["--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}", "--max-restarts=1"]

    def torchrun():  # forked, which saves one import of torch
        sys.argv = ["torchrun", "--nproc-per-node=2", *options, "train.py"]
        runpy.run_module("torch.distributed.run", run_name="__main__")
        sys.exit()

    with Job(tmp_path, before=torchrun, env={"HOME": str(tmp_path)}) as job:
        assert job.wait().code == 0, job.err
    assert sorted(job.out.splitlines()) == ["0 0 2 3"] * 2 + ["1 1 2 3"] * 2
    assert job.err.count(f"onemesh: ranks 0-1 failed at {line_of(tmp_path, 'flaky')}") == 1
    assert job.err.count("AssertionError: flaky") == 1


OWN_GROUP = "dist.init_process_group('gloo', f'file://{os.getcwd()}/meet', rank=RANK, world_size=2)\n"


@srun(OWN_GROUP + SUM + "dist.destroy_process_group()", n=2)
def test_a_script_with_a_group_of_its_own_ends_in_silence(step):
    assert (step.codes, step.out, step.err) == ([0, 0], "0 0 2 3\n1 1 2 3\n", "")


@srun(OWN_GROUP + "run = om.Run()\nif RANK: run.sum(1)\nrun.barrier()", n=2)
def test_a_script_with_a_group_of_its_own_is_watched_too(step):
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


LARGE = "from onemesh.job.monitor import in_rank; in_rank._FEW, in_rank._IDLE = 0, 0.5\nrun = om.Run()\n"


COUNTS_REVIEWS = """
reviews, real = [], in_rank.Diagnosis.review
in_rank.Diagnosis.review = lambda *args: reviews.append(1) or real(*args)
in_rank._IDLE, end = 600, time.monotonic() + 1
while run.sum(time.monotonic() < end): pass
print(len(reviews), flush=True)
in_rank._IDLE = 0.5
run.sum(1) if RANK == 1 else run.barrier()
"""


@srun(LARGE.replace("0.5", "600") + COUNTS_REVIEWS)
def test_in_a_large_job_statuses_are_read_only_when_a_rank_makes_no_progress(step):
    assert (step.codes, step.out) == ([1, 1, 1], "0\n0\n0\n")
    assert step.err.startswith("onemesh: the ranks are in different calls")


@srun(LARGE)
def test_a_large_job_ends_well(step):
    assert step.codes == [0, 0, 0]


UNDER_HYDRA = """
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


@srun(UNDER_HYDRA, n=2, real=(1,))
def test_a_rank_that_fails_under_hydra_is_reported_and_no_thread_keeps_it(step):
    assert step.codes == [1, 1]
    assert step.err.startswith(f"onemesh: rank 1 failed at {line_of(step.folder, 'boom')}")
