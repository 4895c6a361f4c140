import json
import resource
import shutil
import sys

import pytest
from jobs import Job

from onemesh.tools.doctor import host, install


def test_a_sound_install_passes_with_a_real_all_reduce(tmp_path):
    with Job(tmp_path, "doctor", "--json") as job:
        assert job.wait().code == 0, job.out
    answer = json.loads(job.out)
    found = {finding["name"]: finding["text"] for finding in answer["findings"]}
    assert (answer["command"], answer["ok"], answer["exit_code"]) == ("doctor", True, 0)
    assert found == {finding["kind"]: finding["message"] for finding in answer["findings"]}
    assert answer["report"].endswith("No problems.") and "\x1b" not in answer["report"]
    assert found["all-reduce"].startswith("right on 2 ranks")
    assert {"Python", "onemesh", "torch", "driver", "GPUs", "back ends", "shared memory", "open files"} < set(
        found
    )


@pytest.mark.parametrize(
    ("source", "why", "cure"),
    [
        ("raise ImportError('libcudnn.so.9: cannot open shared object file')", "libcudnn.so.9", "is missing"),
        ("import os; os.kill(os.getpid(), 4)", "died of SIGILL", "the processor lacks"),
        ("", "not a package", "hides the real one"),
    ],
    ids=["raises", "crashes", "is hidden"],
)
def test_it_says_why_torch_cannot_be_imported(tmp_path, source, why, cure):
    (tmp_path / "torch.py").write_text(source)
    with Job(tmp_path, command=[sys.executable, "-m", "onemesh", "--doctor"]) as job:
        assert (job.wait().code, job.err) == (1, "")
    assert "`import torch` fails" in job.out
    assert why in job.out
    assert cure in job.out
    assert "open files" in job.out


SOUND = {
    "torch": "2.13.0+cu130",
    "cuda": "13.0",
    "hip": None,
    "driver_cuda": "13.1",
    "backends": ["gloo", "nccl"],
    "nccl": "2.28.9",
    "gpus": [["H100", 80 << 30, 90]] * 2,
    "architectures": ["sm_80", "sm_90"],
    "all_reduce": {"backend": "nccl", "sums": [3.0, 3.0], "seconds": 1},
}


def faults(findings):
    findings = [finding for finding in findings if finding.level != "ok"]
    assert all(finding.cure for finding in findings)
    return "\n".join(finding.text for finding in findings)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, ""),
        ({"cuda": "13.2"}, ""),
        ({"gpus": [["A10", 1, 86]]}, ""),
        ({"gpus": [["B200", 1, 100]], "architectures": ["sm_90", "compute_90"]}, ""),
        ({"torch": "2.9.1"}, "2.9.1 is older than 2.11"),
        ({"driver_cuda": "12.4"}, "it runs CUDA up to 12.4, but torch needs 13.0"),
        ({"cuda": None, "gpus": []}, "it runs CUDA 13.1, but this torch has no CUDA"),
        ({"gpus": []}, "none, though there is a driver"),
        ({"gpus": [["V100", 1, 70]]}, "this torch has no kernels for the V100 (sm_70)"),
        ({"backends": ["gloo"]}, "torch was built without nccl"),
        ({"all_reduce": {"backend": "nccl", "sums": [1, 2]}}, "1 + 2 gave [1, 2] over nccl"),
        ({"all_reduce_error": "stalled"}, "failed on 2 ranks: stalled"),
    ],
)
def test_versions_that_fit_and_that_do_not(change, said):
    facts = SOUND | change
    assert faults([*install.assess(facts, {}), *install.all_reduce(facts)]) == said


RANKS = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "node1", "MASTER_PORT": "1"}
TASK = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (RANKS, None),
        (RANKS | TASK | {"SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, None),
        (RANKS | TASK, "torchrun's say rank 1 of 4, but srun's say rank 0 of 2"),
        ({"RANK": "0"}, "RANK is set without WORLD_SIZE"),
        (RANKS | {"RANK": "4"}, "RANK must be less than WORLD_SIZE"),
        (RANKS | {"MASTER_PORT": ""}, "are not both set"),
        (RANKS | {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, "are to meet at localhost"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, "`python` runs one rank"),
        ({"GLOO_SOCKET_IFNAME": "none7"}, "is no interface here"),
        ({"NCCL_SOCKET_IFNAME": "none"}, "matches no interface"),
        ({"NCCL_SOCKET_IFNAME": "^none", "GLOO_SOCKET_IFNAME": "lo"}, None),
    ],
)
def test_variables_that_contradict_each_other(env, said):
    found = faults(host.variables(env))
    assert said in found if said else not found


def test_small_limits_are_warned_of(monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=64 << 20, free=64 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 8192))
    assert "--shm-size" in host.shared_memory().cure
    assert "ulimit -n 8192" in host.open_files().cure
