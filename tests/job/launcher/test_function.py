import atexit
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import onemesh as om
from onemesh.job.join import join


def total(offset):
    world = join(torch.device("cpu"), "gloo")
    return world.rank, world.sum(torch.tensor(world.rank + offset), "sum")


@pytest.mark.parametrize("n", [1, 3, 9])
def test_results_come_in_rank_order(n):
    assert om.launch(total, n, 10) == [(rank, sum(range(10, 10 + n))) for rank in range(n)]


def test_a_closure_that_cannot_be_pickled_runs_and_a_large_result_returns():
    lock = threading.Lock()

    def make():
        with lock:
            return torch.full((3_000_000,), float(os.environ["RANK"]))

    assert [result.sum().item() for result in om.launch(make, 2)] == [0, 3_000_000]


def test_an_error_is_a_rank_error_with_the_original_as_its_cause():
    def fail():
        world = join(torch.device("cpu"), "gloo")
        if world.rank == 2:
            raise KeyError("lost")
        world.barrier("barrier")

    before = psutil.Process().children(recursive=True)
    with pytest.raises(om.RankError, match=r"rank 2 failed at .*test_function.py") as caught:
        om.launch(fail, 3)
    assert caught.value.rank == 2
    assert isinstance(caught.value.__cause__, KeyError)
    assert str(caught.value).count("Traceback") == 1
    assert psutil.Process().children(recursive=True) == before


def test_a_rank_that_dies_while_it_draws_a_bar_leaves_the_callers_bars_free():
    lock = pytest.importorskip("tqdm").tqdm.get_lock()

    def die():
        with lock:
            signal.raise_signal(signal.SIGKILL)

    with pytest.raises(om.RankError, match="SIGKILL"):
        om.launch(die, 1)
    assert lock.mp_lock.acquire(timeout=1)
    lock.mp_lock.release()


def test_a_hang_is_both_a_rank_error_and_a_hang_error():
    def differ():
        world = join(torch.device("cpu"), "gloo")
        world.barrier(f"call of rank {world.rank}")

    with pytest.raises(om.HangError, match="different calls") as caught:
        om.launch(differ, 2)
    assert isinstance(caught.value, om.RankError)


def test_a_result_that_cannot_be_pickled_is_named():
    with pytest.raises(om.RankError, match="result must be something that pickle can store"):
        om.launch(threading.Lock, 1)


@pytest.mark.parametrize(("fn", "n"), [(total, 0), (total, 1.5), (total, "2"), (total, True), (None, 2)])
def test_bad_arguments(fn, n):
    with pytest.raises(om.InvalidArgumentError):
        om.launch(fn, n)


def test_output_reaches_the_callers_own_streams(capsys):
    om.launch(lambda: (print("out", os.environ["RANK"]), os.write(2, b"from C\n")), 2)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == ["out 0", "out 1"]
    assert err == "from C\n" * 2


def test_ranks_leave_the_callers_exit_handlers_and_files_alone(tmp_path):
    touch = (tmp_path / "ran").touch
    atexit.register(touch)
    with tempfile.TemporaryDirectory() as folder:
        om.launch(lambda: atexit.register((tmp_path / "own").touch) and None, 2)
        assert os.path.isdir(folder)
    atexit.unregister(touch)
    assert os.listdir(tmp_path) == ["own"]


def test_no_descriptor_or_thread_leaks():
    om.launch(total, 2, 0)
    me = psutil.Process()
    before = me.num_fds(), me.num_threads()
    for _ in range(3):
        om.launch(total, 2, 0)
    assert me.num_fds() <= before[0]
    assert me.num_threads() <= before[1]


def test_ranks_draw_their_own_random_numbers_as_new_interpreters_would():
    torch.manual_seed(0)
    assert len(set(om.launch(lambda: torch.rand(()).item(), 3))) == 3


def test_ranks_can_use_threads_after_the_caller_has():
    def multiply():
        torch.set_num_threads(2)
        return (torch.ones(1_000_000) * 2).sum().item()

    def caller():
        multiply()
        return om.launch(multiply, 2)

    assert om.launch(caller, 1) == [[2_000_000] * 2]


def test_launch_from_another_thread():
    results = []
    thread = threading.Thread(target=lambda: results.extend(om.launch(total, 2, 0)))
    thread.start()
    thread.join()
    assert results == [(0, 1), (1, 1)]


def test_a_caller_with_a_process_group_cannot_fork_and_gets_a_new_interpreter():
    def caller():
        dist.init_process_group("gloo")
        scale = torch.tensor(7)

        def fresh():
            started_clean = not dist.is_initialized()
            dist.init_process_group("gloo")
            dist.all_reduce(value := scale.clone())
            return started_clean, value.item()

        return om.launch(fresh, 2)

    assert om.launch(caller, 1) == [[(True, 14)] * 2]


def test_without_fork_a_function_that_cannot_be_pickled_is_named(monkeypatch):
    monkeypatch.setenv("ONEMESH_START", "spawn")
    with pytest.raises(om.InvalidArgumentError, match="must pickle"):
        om.launch(print, 2, threading.Lock())


def test_a_function_typed_at_a_prompt_runs_with_and_without_fork():
    cells = (
        "import os, onemesh as om\n"
        "def double(x): return 2 * x + int(os.environ['RANK'])\n\n"
        "print(om.launch(double, 2, 10))\n"
        "os.environ['ONEMESH_START'] = 'spawn'\n"
        "print(om.launch(double, 2, 20))\n"
    )
    done = subprocess.run([sys.executable, "-i"], input=cells, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["[20, 21]", "[40, 41]"], done.stderr


def test_an_interrupt_in_the_caller_ends_the_ranks():
    def caller():
        def interrupt(pid):
            if os.environ["RANK"] == "1":
                os.kill(pid, signal.SIGINT)
            time.sleep(600)

        with pytest.raises(KeyboardInterrupt):
            om.launch(interrupt, 2, os.getpid())
        return len(psutil.Process().children(recursive=True))

    assert om.launch(caller, 1) == [0]


@pytest.mark.gpu(2)
def test_launch_after_cuda_has_started():
    torch.zeros(1, device="cuda")

    def on_gpu():
        run = om.Run()
        return run.device.index, run.sum(torch.ones((), device=run.device)).item()

    assert om.launch(on_gpu, 2) == [(0, 2), (1, 2)]


def test_the_callers_garbage_is_finalised_in_no_other_process(tmp_path):
    class Cycle:
        def __init__(self):
            self.me = self

        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def crowd():  # enough to set off a collection
        return [[] for _ in range(100_000)]

    def caller():
        pid = os.getpid()
        os.register_at_fork(before=lambda: os.getpid() == pid and Cycle(), after_in_child=crowd)
        om.launch(int, 2)
        gc.collect()
        return str(pid)

    assert om.launch(caller, 1) == os.listdir(tmp_path)


@pytest.mark.parametrize("hangs", ["_Server.serve", "run_rank"])
def test_a_process_that_hangs_after_its_fork_ends_the_job(monkeypatch, hangs):
    monkeypatch.setattr("onemesh.job.launcher.local_ranks._LEAST_START", 0)
    monkeypatch.setattr(f"onemesh.job.launcher.fork_server.{hangs}", lambda *args: time.sleep(1000))
    before = psutil.Process().children(recursive=True)
    with pytest.raises(om.HangError, match="ranks 0-1 did not start within 1 s"):
        om.launch(int, 2, timeout=1)
    assert psutil.Process().children(recursive=True) == before
