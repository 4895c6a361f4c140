"""Failures from the field: each ends in one report, the true cause first, and leaves no process."""

import os
import signal
import socket
import time

import jobs
import psutil
import pytest
from jobs import Case, Job, line_of, run, runs
from ranks import thorough

# The ranks note when they go wrong, so that a slow start on a busy machine is not counted.
NOTE_TIME = "open('time', 'w').write(str(time.time()))"
TRAINING = """
run = om.Run(timeout=3600)
model = run.model(torch.nn.Linear(2, 1))
data = run.loader(torch.utils.data.TensorDataset(torch.randn(48, 2)), batch_size=6{loader})
for step, (x,) in enumerate(data):
    {inside}
    run.backward(model(x).mean())
{after}
"""


def training(inside="pass", after="", loader=""):
    return TRAINING.format(inside=inside, after=after, loader=loader)


def seconds_to_report(job):
    return job.reported_at - float((job.folder / "time").read_text())


@pytest.mark.quick
@runs(
    """
        run = om.Run()
        class Block(torch.nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
            def forward(self, x):
                if self.inner is None:
                    raise RuntimeError(
                        f"Expected all tensors to be on the same device, but found cuda:{run.rank} and cpu")
                return self.inner(x)
        net = None
        for _ in range(30):
            net = Block(net)
        time.sleep(run.rank / 20)
        net(torch.ones(1))
    """,
    n=8,
)
def test_the_same_error_on_eight_ranks_is_one_short_traceback(job):
    lines = job.err.splitlines()
    assert job.code == 1
    assert lines[0] == f"onemesh: ranks 0-7 failed at {line_of(job.folder, 'raise RuntimeError')}"
    assert len(lines) <= 25
    assert job.err.count("Traceback") == 1
    assert "net(torch.ones(1))" in job.err
    assert lines[-2].endswith("but found cuda:<rank> and cpu")
    assert "register_buffer" in lines[-1]


@runs(training("if run.rank == 2 and step == 3: {}['label']"), n=4)
def test_an_error_on_one_rank_is_printed_alone(job):
    assert job.code == 1
    assert job.err.splitlines() == [
        f"onemesh: rank 2 failed at {line_of(job.folder, 'label')}",
        "  Traceback (most recent call last):",
        '    File "train.py", line 8, in <module>',
        "      if run.rank == 2 and step == 3: {}['label']",
        "KeyError: 'label'",
        "onemesh: 3 other ranks were stopped, or only lost a peer",
    ]


@runs(
    """
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            assert RANK != 1, "bad shard"
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(0.5 * (RANK == 1))
    """,
    n=3,
)
def test_peers_that_lose_a_closed_group_are_not_blamed(job):
    assert job.err.startswith("onemesh: rank 1 failed at")
    assert "AssertionError: bad shard" in job.err
    assert "Connection" not in job.err


@runs(
    """
        om.Run()
        time.sleep(0.5 * (RANK != 2))
        raise ValueError("first") if RANK == 2 else TypeError("later")
    """,
    n=3,
)
def test_distinct_errors_come_in_the_order_of_time(job):
    err = job.err
    assert err.index("rank 2 failed") < err.index("first\n") < err.index("ranks 0-1 failed")


@thorough
def test_thirty_two_ranks_train_and_fail_with_one_report(tmp_path):
    script = """
        run = om.Run()
        model = run.model(torch.nn.Linear(4, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            opt.zero_grad()
            loss = run.backward(model(run.split(torch.ones(64, 4))).square().mean())
            opt.step()
            run.print(loss.item())
        om.enforce_eq(step, 3, "steps")
    """
    job = run(tmp_path, script, n=32)
    first, _, last = map(float, job.out.split())
    assert last < first
    assert job.code == 1
    assert job.err.startswith("onemesh: ranks 0-31 failed at")
    assert job.err.count("onemesh:") == job.err.count("Traceback") == 1


@runs(training(after=f"if run.is_main: {NOTE_TIME}; run.save('ckpt', dict(model=model))"), n=3)
def test_a_save_on_rank_0_alone_is_reported_at_once(job):
    assert job.code == 1
    assert job.err.startswith("onemesh: ranks 1-2 ended while others wait")
    assert f"at {line_of(job.folder, 'run.save')}" in job.err
    assert "if run.is_main" in job.err
    assert "run.alone()" in job.err
    assert seconds_to_report(job) < 5


@runs(training(f"if run.rank == 1 and step == 2: {NOTE_TIME}; continue"), n=3)
def test_a_batch_skipped_in_mid_epoch_is_reported_at_the_next_one(job):
    assert job.code == 1
    assert line_of(job.folder, "run.backward") in job.err
    assert "on the same batch, but rank 1 skipped one" in job.err
    assert "`continue`" in job.err
    assert seconds_to_report(job) < 5


@runs(training(f"if run.rank == 1 and step == 7: {NOTE_TIME}; continue", after="run.barrier()"), n=3)
def test_a_skipped_last_batch_names_each_groups_call_and_line(job):
    assert job.code == 1
    assert job.err.startswith("onemesh: the ranks are in different calls")
    [others] = [line for line in job.err.splitlines() if line.startswith("  ranks 0, 2: ")]
    assert others.endswith(line_of(job.folder, "run.backward"))
    assert f"  rank 1: barrier at {line_of(job.folder, 'run.barrier')}" in job.err
    assert "`continue`" in job.err
    assert seconds_to_report(job) < 5


@runs(training(f"if run.rank == 1 and step == 2: {NOTE_TIME}; sys.exit()"), n=3)
def test_a_rank_that_leaves_early_with_status_0_is_the_cause(job):
    assert job.code == 1
    assert job.err.startswith("onemesh: rank 1 ended while others wait")
    assert f"rank 1: ended without an exception at {line_of(job.folder, 'sys.exit')}" in job.err
    assert line_of(job.folder, "run.backward") in job.err
    assert seconds_to_report(job) < 5


@pytest.mark.parametrize(
    "case",
    [
        Case(f"if RANK == 1: {NOTE_TIME}; sys.exit()\n{join}")
        for join in ("om.Run(timeout=3600)", "dist.init_process_group('gloo')")
    ],
    ids=["Run", "plain torch"],
)
def test_a_rank_that_ends_before_it_joins_is_the_cause(job):
    assert job.err.startswith("onemesh: rank 1 ended while others wait")
    assert seconds_to_report(job) < 5


def rank_1(fault):
    return Case(training(f"if run.rank == 1 and step == 2: {NOTE_TIME}; {fault}"), n=3)


@pytest.mark.parametrize(
    ("case", "code", "heading", "detail"),
    [
        (rank_1("os.kill(os.getpid(), signal.SIGKILL)"), 137, "rank 1 died of SIGKILL", "lack of memory"),
        (
            rank_1("os.kill(os.getpid(), signal.SIGSTOP)"),
            1,
            "rank 1 stopped running",
            "ranks 0, 2: waiting in",
        ),
        (
            rank_1("__import__('ctypes').string_at(0)"),
            139,
            "rank 1 died of SIGSEGV at train.py:8",
            "string_at(0)",
        ),
        (rank_1("os._exit(7)"), 7, "rank 1 exited with status 7", "2 other ranks"),
        (rank_1("sys.exit('no data')"), 1, "rank 1 exited with status 1 at train.py:8", "no data"),
        (rank_1("torch.empty(2**60, dtype=torch.uint8)"), 1, "rank 1 failed", "run.microbatches"),
    ],
    ids=["killed", "stopped", "segfault", "os._exit", "sys.exit", "out of memory"],
)
def test_a_rank_that_dies_is_blamed_and_the_network_is_not(job, code, heading, detail):
    assert job.code == code
    assert job.err.startswith(f"onemesh: {heading}")
    assert detail in job.err
    assert "Connection" not in job.err
    assert seconds_to_report(job) < 5


KILL_WORKER = "__import__('psutil').Process().children()[0].kill(); time.sleep(0.2)"


@runs(training(f"if run.rank == 1 and step == 1: {NOTE_TIME}; {KILL_WORKER}", loader=", num_workers=1"))
def test_a_dead_loader_worker_is_the_cause(job):
    assert job.code == 1
    assert job.err.startswith("onemesh: rank 1 failed")
    assert "hint: a loader worker died" in job.err
    assert seconds_to_report(job) < 5


@runs("""
        dist.init_process_group("gloo")
        mine = torch.ones(2 + RANK)
        dist.all_gather([torch.empty_like(mine) for _ in range(2)], mine)
        dist.barrier()
    """)
def test_a_ragged_gather_of_plain_torch_gets_a_hint(job):
    assert job.code != 0
    assert line_of(job.folder, "all_gather") in job.err
    assert "`run.gather`" in job.err


TOGETHER = f"""
    run = om.Run(timeout=3600)
    with run.together():
        if run.rank == 1: {NOTE_TIME}; raise OSError("no such shard")
        %s
"""


@pytest.mark.parametrize(
    "case",
    [Case(TOGETHER % others, n=3) for others in ("run.sum(1)", "dist.all_reduce(torch.ones(1))")],
    ids=["ours", "plain torch"],
)
def test_an_error_under_together_is_first_when_others_are_in_a_collective(job):
    assert job.code == 1
    assert job.err.startswith(f"onemesh: rank 1 failed at {line_of(job.folder, 'no such shard')}")
    assert "ranks 0, 2: waiting in" in job.err
    assert seconds_to_report(job) < 5


def test_two_jobs_on_one_machine_both_run_and_listen_on_loopback_alone(tmp_path):
    script = """
        run = om.Run()
        run.print("up")
        while not os.path.exists("go"): time.sleep(0.01)
        run.print(run.sum(1))
    """
    jobs.write(tmp_path, script)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        Job(tmp_path, "run", "-n", 2, "train.py", env={"MASTER_PORT": str(taken.getsockname()[1])}) as one,
        Job(tmp_path, "run", "-n", 3, "train.py") as other,
    ):
        jobs.wait_until(lambda: one.out and other.out)
        sockets = [link for process in other.processes() for link in process.net_connections()]
        own = [link.laddr for link in sockets if link.status == psutil.CONN_LISTEN]
        assert len(own) > 3
        assert {address.ip for address in own} == {"127.0.0.1"}
        (tmp_path / "go").touch()
        assert (one.wait().code, one.out, one.err) == (0, "up\n2\n", "")
        assert (other.wait().code, other.out, other.err) == (0, "up\n3\n", "")


ENDLESS = """
    import subprocess
    run = om.Run()
    subprocess.Popen(["sleep", "600"])
    data = run.loader(torch.utils.data.TensorDataset(torch.randn(48, 2)), batch_size=6, num_workers=2)
    for step, _ in data.steps(10**9):
        run.barrier()
        if step == 1: run.print("up")
        time.sleep(0.1 * RANK)
"""


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["from the terminal", "to the launcher alone"])
def test_ctrl_c_ends_all_with_a_short_report(tmp_path, send):
    jobs.write(tmp_path, ENDLESS)
    with Job(tmp_path, "run", "-n", 2, "train.py") as job:
        jobs.wait_until(lambda: job.out)
        assert len(job.processes()) >= 10
        send(job.pid, signal.SIGINT)
        assert job.wait().code == 130
        assert job.processes() == []
        assert "got Ctrl-C at train.py" in job.err
        assert "Traceback" not in job.err


def test_a_killed_launcher_leaves_no_rank_worker_or_helper(tmp_path):
    jobs.write(tmp_path, ENDLESS)
    with Job(tmp_path, "run", "-n", 2, "train.py") as job:
        jobs.wait_until(lambda: job.out)
        os.kill(job.pid, signal.SIGKILL)
        jobs.wait_until(lambda: not job.processes(), 4)


def test_ctrl_c_reaches_a_script_once_and_lets_it_clean_up(tmp_path):
    script = """
        try:
            print("up"); [time.sleep(0.1) for _ in range(6000)]  # Python can miss a signal as a sleep begins
        except KeyboardInterrupt:
            time.sleep(1.5 * (RANK == 0))
            print("saved")
    """
    jobs.write(tmp_path, script)
    with Job(tmp_path, "run", "-n", 2, "train.py") as job:
        jobs.wait_until(lambda: job.out.count("up") == 2)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait().code == 130
        assert job.out.count("saved") == 2


def test_a_second_ctrl_c_ends_ranks_that_ignore_it(tmp_path):
    jobs.write(tmp_path, "signal.signal(2, lambda *_: print('no')); print('up')\nwhile 1: time.sleep(0.1)")
    with Job(tmp_path, "run", "-n", 2, "--grace", 600, "train.py") as job:
        jobs.wait_until(lambda: job.out.count("up") == 2)
        os.killpg(job.pid, signal.SIGINT)
        jobs.wait_until(lambda: job.out.count("no") == 2)
        time.sleep(0.1)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait().code == 130
        assert job.processes() == []


def with_finally(others, last, timeout=600):
    return Case(f"""
        run = om.Run(timeout={timeout})
        try:
            if RANK == 1: raise ValueError("true cause")
            {others}
        finally:
            if RANK == 1: {last}
    """)


@pytest.mark.parametrize(
    "case",
    [
        with_finally("run.sum(1)", "run.save('ckpt', {})"),
        with_finally("pass", "run.barrier()"),
        with_finally("time.sleep(600)", "dist.barrier()", timeout=2),
    ],
    ids=["another call", "ended", "plain torch"],
)
def test_an_exception_that_leads_a_rank_into_a_last_call_heads_the_report(job):
    assert job.code == 1
    assert job.err.startswith(f"onemesh: rank 1 had an exception at {line_of(job.folder, 'raise')}"), job.err
    assert job.err.count("ValueError: true cause") == 1


@runs("""
        run = om.Run()
        try:
            open("no such file")
        except OSError:
            if RANK == 1: 1 / 0
            run.barrier()
    """)
def test_a_harmless_exception_that_is_being_handled_does_not_displace_the_cause(job):
    assert job.err.startswith(f"onemesh: rank 1 failed at {line_of(job.folder, '1 / 0')}"), job.err


@runs("""
        import resource
        run = om.Run()
        if RANK == 1: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
        run.save("ckpt", {"a": torch.ones(10**5), "b": torch.ones(10**5)}, wait=False)
    """)
def test_a_background_save_that_fails_at_exit_is_reported_once(job):
    assert job.code == 1
    assert job.err.count("the background save of") == 1, job.err
    assert f"failed at {line_of(job.folder, 'run.save')}" in job.err.splitlines()[0]
    assert "File too large" in job.err


@runs("""
        run = om.Run()
        if RANK == 1: os.pwrite = lambda *args: os._exit(7)
        run.save("ckpt", {"a": torch.ones(10)}, wait=False)
        time.sleep(600)
    """)
def test_a_background_save_that_only_loses_a_rank_adds_nothing_to_the_report(job):
    assert job.err.startswith("onemesh: rank 1 exited with status 7"), job.err
    assert "background" not in job.err
