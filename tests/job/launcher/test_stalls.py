"""A stall ends at the timeout, with stacks. A rank that is slow but works is left alone."""

import os
import signal
import time

import jobs
import pytest
from jobs import Case, Job, line_of, runs

from onemesh.job.monitor import diagnosis

STALL = """
    dist.init_process_group("gloo")
    def read_shard():
        %s
    if RANK == 2: read_shard()
    dist.all_reduce(torch.ones(1))
"""
WAITS = ["time.sleep(600)", "__import__('ctypes').PyDLL(None).read(os.pipe()[0], bytes(600), (600))"]


@pytest.mark.parametrize(
    "case", [Case(STALL % wait, "--timeout", 2.5, n=4) for wait in WAITS], ids=["asleep", "in C with the GIL"]
)
def test_a_stall_in_plain_torch_shows_who_waits_where(job):
    lines = job.err.splitlines()
    assert job.code == 1
    assert lines[1] == f"  rank 2: in no call to other ranks, at {line_of(job.folder, '(600)')}"
    assert f"  ranks 0-1, 3: waiting in torch.distributed at {line_of(job.folder, 'all_reduce')}" in lines
    assert job.err.count("in read_shard") == job.err.count("dist.all_reduce(") == 1
    assert "HangError: the job stalled (timeout: 2.5 s)" in lines


@runs("""
        class Stuck(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                time.sleep(600 * RANK)
                return index
        run = om.Run(timeout=1)
        for batch in run.loader(Stuck(), batch_size=2, num_workers=1):
            run.sum(batch.sum())
    """)
def test_the_runs_own_timeout_ends_a_wait_for_a_stuck_loader_worker(job):
    assert job.code == 1
    assert f"rank 1: waiting in torch at {line_of(job.folder, 'run.loader')}" in job.err
    assert "(timeout: 1 s)" in job.err


def test_slow_work_of_every_kind_outlasts_the_timeout(tmp_path):
    script = """
        import subprocess, threading
        def until(seconds):
            end = time.monotonic() + seconds
            return iter(lambda: time.monotonic() < end, False)
        def download():
            with open("file", "wb", 0) as file:
                for _ in until(2.5): file.write(bytes(4096)); time.sleep(0.1)
        def compute():
            for _ in until(2.5): pass
        def trickle():
            for _ in until(2.5): time.sleep(0.3)
        def in_a_thread():
            thread = threading.Thread(target=download); thread.start(); thread.join()
        def in_a_process():
            subprocess.run(["timeout", "2.5", "sh", "-c", "while :; do :; done"])
        def asleep_under_main_first():
            with run.main_first(): time.sleep(2.5 * run.is_main)
        run = om.Run(timeout=1.5)
        work = globals()[sys.argv[1]]
        if run.is_main or work is asleep_under_main_first: work()
        run.print(run.sum(1))
    """
    jobs.write(tmp_path, script)
    kinds = ["compute", "trickle", "in_a_thread", "in_a_process", "asleep_under_main_first"]
    for job in [Job(tmp_path, "run", "-n", 2, "train.py", kind) for kind in kinds]:
        with job:
            assert (job.wait().code, job.out) == (0, "2\n"), job.err
            assert job.err.count("onemesh:") <= 1


@runs("""
        run = om.Run(timeout=1)
        for _ in range(30 * RANK): time.sleep(0.1)
        run.barrier()
    """)
def test_a_long_wait_for_a_working_rank_is_told_once(job):
    assert job.code == 0
    assert job.err.splitlines() == [
        "onemesh: rank 0 waited for 1 s; the job goes on while others work",
        f"  rank 1: in no call to other ranks, at {line_of(job.folder, 'sleep')}",
        f"  rank 0: waiting in barrier at {line_of(job.folder, 'barrier')}",
    ]


@runs(
    """
        dist.init_process_group("gloo")
        end, going = time.monotonic() + 2, torch.ones(1)
        while going:
            going.fill_(time.monotonic() < end)
            dist.all_reduce(going, dist.ReduceOp.MIN)
        time.sleep(1.5)
    """,
    "--timeout",
    1,
)
def test_a_loop_of_plain_collectives_and_a_rest_of_all_ranks_are_no_stalls(job):
    assert (job.code, job.err) == (0, "")


def test_a_job_that_is_suspended_as_a_whole_goes_on(tmp_path):
    script = """
        run = om.Run(timeout=2)
        run.print("up")
        while RANK and not os.path.exists("go"): time.sleep(0.01)
        run.barrier()
    """
    jobs.write(tmp_path, script)
    with Job(tmp_path, "run", "-n", 2, "train.py") as job:
        jobs.wait_until(lambda: job.out)
        time.sleep(0.4)
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(3)
        os.killpg(job.pid, signal.SIGCONT)
        time.sleep(0.3)
        (tmp_path / "go").touch()
        assert job.wait().code == 0, job.err


PREFETCH = """
    import queue, threading
    def prefetch():
        queue.Queue().get()
    run = om.Run()
    %s
"""


@runs(PREFETCH % "prefetch()", "--timeout", 2)
def test_ranks_that_are_all_blocked_outside_torch_end_at_the_timeout(job):
    assert job.code == 1
    assert f"ranks 0-1: in no call to other ranks, at {line_of(job.folder, '.get()')}" in job.err


@runs(PREFETCH % "if RANK: threading.Thread(target=prefetch, name='feeder').start()", "--timeout", 2)
def test_a_rank_that_a_thread_keeps_ends_at_the_timeout(job):
    assert job.code == 1
    assert "rank 1: past the end of its script" in job.err
    assert f"still running at {line_of(job.folder, '.get()')}\n    Thread 'feeder':" in job.err
    assert "daemon=True" in job.err


@runs("""
        run, write = om.Run(timeout=1.5), os.pwrite
        from onemesh.job.monitor import activity
        activity._BYTES = 1 << 40  # as for a socket, whose bytes /proc does not count
        os.pwrite = lambda *args: time.sleep(0.25) or write(*args)
        run.save("ckpt", {"w": [torch.ones(1) for _ in range(8)]}, wait=False)
    """)
def test_a_slow_save_in_the_background_is_no_stall(job):
    assert (job.code, job.err) == (0, "")


@runs("""
        import contextlib, resource
        run, files = om.Run(timeout=2), []
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        with contextlib.suppress(OSError):
            while True: files.append(open(os.devnull))
        time.sleep(1.5)
        run.sum(1) if RANK else run.barrier()
    """)
def test_the_watch_outlasts_a_lack_of_descriptors(job):
    assert job.err.startswith("onemesh: the ranks are in different calls")


@runs(
    """
        def clean_up():
            __import__("ctypes").PyDLL(None).sleep(600)
        if RANK: clean_up()
    """,
    before=lambda: setattr(diagnosis, "_LINGER", 3),
)
def test_a_rank_that_is_frozen_after_the_others_end_is_reported_with_its_stack(job):
    assert job.code == 1
    assert job.err.startswith("onemesh: rank 1 did nothing for 3 s, though the others have ended\n")
    assert job.err.count("in clean_up") == job.err.count("HangError: a rank does not end") == 1
