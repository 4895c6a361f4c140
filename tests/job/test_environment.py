"""The names and formats are those of torchrun's source, the srun(1) and sbatch(1) pages of SLURM 22.05,
a real Open MPI 5 job, and the collective controller of `paddle.distributed.launch`."""

import fcntl
import os
import subprocess
import sys
import termios

import pytest

import onemesh as om
from onemesh.job.environment import Identity, address, identity, read_node_list


def variables(text):
    return dict(item.split("=") for item in text.split())


TORCHRUN = variables("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=29500")
BATCH = variables("""
    SLURM_JOB_ID=81 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NTASKS=16
    SLURM_TASKS_PER_NODE=4(x4) SLURM_JOB_NODELIST=gpu[01-03,07]
""")
SRUN = BATCH | variables("""
    SLURM_STEP_ID=2 SLURM_PROCID=7 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_NUM_TASKS=8
    SLURM_STEP_TASKS_PER_NODE=3(x2),2 SLURM_STEP_NODELIST=gpu[02-03,07]
""")
MPIRUN = variables("""
    OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2
    PMIX_NAMESPACE=prterun-a-1@1
""")
PADDLE = variables("""
    PADDLE_TRAINER_ID=2 PADDLE_TRAINERS_NUM=4 PADDLE_RANK_IN_NODE=0 PADDLE_LOCAL_SIZE=2
    PADDLE_TRAINER_ENDPOINTS=10.0.0.1:6070,10.0.0.1:6071,10.0.0.2:6070,10.0.0.2:6071
""")
PLACES = {
    "no launcher": ({}, Identity()),
    "torchrun": (TORCHRUN, Identity(5, 8, 1, 4)),
    "srun": (SRUN, Identity(7, 8, 1, 2)),
    "mpirun": (MPIRUN, Identity(3, 4, 1, 2)),
    "paddle": (PADDLE, Identity(2, 4, 0, 2)),
    "a batch script without srun": (BATCH, Identity()),
    "salloc's shell": (BATCH | {"SLURM_STEP_ID": "4294967290"}, Identity()),
    "torchrun under srun": (SRUN | TORCHRUN, Identity(5, 8, 1, 4)),
    "mpirun under srun": (SRUN | MPIRUN, Identity(3, 4, 1, 2)),
    "a local rank alone": ({"PADDLE_RANK_IN_NODE": "1"}, Identity(0, 1, 1, 2)),
}


@pytest.mark.parametrize("name", PLACES)
def test_identity(name):
    env, expected = PLACES[name]
    assert identity(env) == expected


def where(env):
    return address(identity(env), env)


def test_address():
    assert where(TORCHRUN) == ("a", 29500)
    assert where(PADDLE) == ("10.0.0.1", 6070)
    assert where(PADDLE | {"PADDLE_MASTER": "10.0.0.1:41000"}) == ("10.0.0.1", 41000)
    assert where(MPIRUN) is None
    assert where(MPIRUN | {"MASTER_ADDR": "a"})[0] == "a"
    assert where(SRUN | {"MASTER_ADDR": "a", "MASTER_PORT": "7"}) == ("a", 7)


def test_slurm_meets_on_the_steps_first_node_at_a_port_of_the_steps_own():
    assert where(SRUN)[0] == "gpu02"
    assert where(SRUN) == where(SRUN | {"SLURM_PROCID": "0"})
    assert where(SRUN | {"SLURM_STEP_NODELIST": "gpu07"})[0] == "127.0.0.1"
    assert (
        len({where(SRUN | other)[1] for other in ({}, {"SLURM_STEP_ID": "3"}, {"SLURM_JOB_ID": "82"})}) == 3
    )


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu[01-03,07]", "gpu01 gpu02 gpu03 gpu07"),
        ("a,b-1.x,c[9-10]", "a b-1.x c9 c10"),
        ("r[1-2]n[08-09]-ib,z", "r1n08-ib r1n09-ib r2n08-ib r2n09-ib z"),
        ("n[099-100]", "n099 n100"),
    ],
)
def test_node_lists(text, hosts):
    assert read_node_list(text) == (hosts.split()[0], len(hosts.split()))


def test_a_task_that_sees_one_gpu_uses_it_but_ranks_of_torchrun_never_share_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert (identity(SRUN).gpu(1), identity(SRUN).gpu(2)) == (0, 1)
    assert identity(MPIRUN).gpu(1) == 0
    assert identity(TORCHRUN).gpu(1) == 1


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (TORCHRUN | {"RANK": "x"}, "RANK must be a whole number"),
        (TORCHRUN | {"RANK": "8"}, "RANK must be less than WORLD_SIZE"),
        (TORCHRUN | {"LOCAL_RANK": "4"}, "LOCAL_RANK must be less than LOCAL_WORLD_SIZE"),
        (TORCHRUN | {"MASTER_PORT": "70000"}, "at most 65535"),
        (TORCHRUN | {"MASTER_ADDR": ""}, "MASTER_ADDR and MASTER_PORT are not both set"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[01-"}, "expected a SLURM node list"),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu[5-3]"}, "expected a SLURM node list"),
        (SRUN | {"SLURM_STEP_NODELIST": ","}, "expected a SLURM node list"),
        (SRUN | {"SLURM_STEP_NODELIST": "a" + "[1]" * 40_000}, "expected a SLURM node list"),
        (SRUN | {"SLURM_STEP_NODELIST": f"a[1-{'9' * 5000}]"}, "expected a SLURM node list"),
        (SRUN | {"SLURM_STEP_NODELIST": "a[1-99999999999]"}, "may name 131072 nodes"),
        (SRUN | {"SLURM_STEP_NODELIST": "a[0-999]b[0-999]c[0-999]"}, "may name 131072 nodes"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "2(x99999999999)"}, "must be at most 131072"),
        (TORCHRUN | {"WORLD_SIZE": "9" * 5000}, "WORLD_SIZE must be at most 1048576"),
        (TORCHRUN | {"MASTER_ADDR": "a" * 5000}, "at most 253 characters"),
        (TORCHRUN | {"MASTER_ADDR": "a..b"}, "MASTER_ADDR must be an address"),
    ],
)
def test_variables_that_cannot_be_right(env, said):
    with pytest.raises(om.InvalidArgumentError, match=said) as caught:
        where(env)
    assert len(caught.value.message) < 200


def size_of_job(**terminal):
    command = [sys.executable, "-c", "from onemesh.job.environment import identity; print(identity().size)"]
    env = {**os.environ, **SRUN, "SLURM_PTY_PORT": "1"}
    return int(
        subprocess.run(command, env=env, start_new_session=True, stdout=subprocess.PIPE, **terminal).stdout
    )


def test_the_shell_of_srun_pty_is_one_rank_and_an_srun_from_it_is_one_job():
    leader, follower = os.openpty()
    with open(leader), open(follower) as terminal:
        assert size_of_job(stdin=terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY)) == 1
    assert size_of_job() == 8


def test_a_pod_with_one_gpu_needs_no_local_rank(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert identity({"RANK": "3", "WORLD_SIZE": "4"}).gpu(visible=1) == 0
