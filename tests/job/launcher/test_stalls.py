"""A stall ends at the timeout, with stacks. A rank that is slow but works is left alone."""

import os
import signal
import time

import jobs
import pytest
from jobs import Job, line_of, run

from onemesh.job.monitor import diagnosis


@pytest.mark.parametrize(
    "stuck",
    ["time.sleep(600)", "__import__('ctypes').PyDLL(None).read(os.pipe()[0], bytes(600), (600))"],
    ids=["asleep", "in C with the GIL"],
)
def test_a_stall_in_plain_torch_shows_who_waits_where(tmp_path, stuck):
    script = f"""
        dist.init_process_group("gloo")
        def read_shard():
            {stuck}
        if RANK == 2: read_shard()
        dist.all_reduce(torch.ones(1))
    """
    job = run(tmp_path, script, "--timeout", 2.5, n=4)
    lines = job.err.splitlines()
    assert job.code == 1
    assert lines[1] == f"  rank 2: in no call to other ranks, at {line_of(tmp_path, '(600)')}"
    assert f"  ranks 0-1, 3: waiting in torch.distributed at {line_of(tmp_path, 'all_reduce')}" in lines
    assert job.err.count("in read_shard") == job.err.count("dist.all_reduce(") == 1
    assert "HangError: the job stalled (timeout: 2.5 s)" in lines


def test_the_runs_own_timeout_ends_a_wait_for_a_stuck_loader_worker(tmp_path):
    script = """
        class Stuck(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                time.sleep(600 * RANK)
                return index
        run = om.Run(timeout=1)
        for batch in run.loader(Stuck(), batch_size=2, num_workers=1):
            run.sum(batch.sum())
    """
    job = run(tmp_path, script)
    assert job.code == 1
    assert f"rank 1: waiting in torch at {line_of(tmp_path, 'run.loader')}" in job.err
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


def test_a_long_wait_for_a_working_rank_is_told_once(tmp_path):
    script = """
        run = om.Run(timeout=1)
        for _ in range(30 * RANK): time.sleep(0.1)
        run.barrier()
    """
    job = run(tmp_path, script)
    assert job.code == 0
    assert job.err.splitlines() == [
        "onemesh: rank 0 waited for 1 s; the job goes on while others work",
        f"  rank 1: in no call to other ranks, at {line_of(tmp_path, 'sleep')}",
        f"  rank 0: waiting in barrier at {line_of(tmp_path, 'barrier')}",
    ]


def test_a_loop_of_plain_collectives_and_a_rest_of_all_ranks_are_no_stalls(tmp_path):
    script = """
        dist.init_process_group("gloo")
        end, going = time.monotonic() + 2, torch.ones(1)
        while going:
            going.fill_(time.monotonic() < end)
            dist.all_reduce(going, dist.ReduceOp.MIN)
        time.sleep(1.5)
    """
    job = run(tmp_path, script, "--timeout", 1)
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


def test_ranks_that_are_all_blocked_outside_torch_or_kept_by_a_thread_end_at_the_timeout(tmp_path):
    script = """
        import queue, threading
        def prefetch():
            queue.Queue().get()
        run = om.Run()
        if sys.argv[1] == "all": prefetch()
        elif RANK: threading.Thread(target=prefetch, name="feeder").start()
    """
    jobs.write(tmp_path, script)
    where = line_of(tmp_path, ".get()")
    blocked, kept = (
        Job(tmp_path, "run", "-n", 2, "--timeout", 2, "train.py", kind) for kind in ("all", "one")
    )
    with blocked, kept:
        assert (blocked.wait().code, kept.wait().code) == (1, 1)
    assert f"ranks 0-1: in no call to other ranks, at {where}" in blocked.err
    assert "rank 1: past the end of its script" in kept.err
    assert f"still running at {where}\n    Thread 'feeder':" in kept.err
    assert "daemon=True" in kept.err


def test_a_slow_save_in_the_background_is_no_stall(tmp_path):
    script = """
        run, write = om.Run(timeout=1.5), os.pwrite
        from onemesh.job.monitor import activity
        activity._BYTES = 1 << 40  # as for a socket, whose bytes /proc does not count
        os.pwrite = lambda *args: time.sleep(0.25) or write(*args)
        run.save("ckpt", {"w": [torch.ones(1) for _ in range(8)]}, wait=False)
    """
    job = run(tmp_path, script)
    assert (job.code, job.err) == (0, "")


def test_the_watch_outlasts_a_lack_of_descriptors(tmp_path):
    script = """
        import contextlib, resource
        run, files = om.Run(timeout=2), []
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        with contextlib.suppress(OSError):
            while True: files.append(open(os.devnull))
        time.sleep(1.5)
        run.sum(1) if RANK else run.barrier()
    """
    job = run(tmp_path, script)
    assert job.err.startswith("onemesh: the ranks are in different calls")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_ddp_that_outlives_its_group_does_not_keep_a_rank_from_ending(tmp_path, start):
    script = """
        from torch.distributed import destroy_process_group, init_process_group
        for _ in range(2):
            init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            model(torch.ones(2)).sum().backward()
            time.sleep(0.3 * RANK)  # so gloo's thread on rank 0 is the last to hold this tensor
            dist.all_reduce(torch.ones(1), async_op=True)
            destroy_process_group()
            del model
            __import__("gc").collect()
            time.sleep(0.6)
    """
    job = run(tmp_path, script, "--timeout", 20, env={"ONEMESH_START": start})
    assert (job.code, job.err) == (0, "")


def test_a_rank_that_is_frozen_after_the_others_end_is_reported_with_its_stack(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnosis, "_LINGER", 3)
    script = """
        def clean_up():
            __import__("ctypes").PyDLL(None).sleep(600)
        if RANK: clean_up()
    """
    job = run(tmp_path, script)
    assert job.code == 1
    assert job.err.startswith("onemesh: rank 1 did nothing for 3 s, though the others have ended\n")
    assert job.err.count("in clean_up") == job.err.count("HangError: a rank does not end") == 1
