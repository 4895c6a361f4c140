"""The lines that each launcher prints when four ranks raise one error."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

FAULT = "import torch\ntorch.ones(2) @ torch.ones(3)\n"
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
JOBS = {
    "onemesh": (["onemesh", "run", "-n", "4", "--devices", "cpu"], "import onemesh\nonemesh.Run()\n"),
    "DDP": (TORCHRUN, "import torch.distributed as dist\ndist.init_process_group('gloo')\n"),
    # `accelerate launch` hands several ranks to torchrun; on CPUs it has no launcher but mpirun.
    "Accelerate": (TORCHRUN, "from accelerate import Accelerator\nAccelerator(cpu=True)\n"),
    "Fabric": ([], "from lightning.fabric import Fabric\nFabric(accelerator='cpu', devices=4).launch()\n"),
}


def lines(launcher, start):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        script.write_text(start + FAULT)
        command = [sys.executable, *(["-m", *launcher] if launcher else []), script.name]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        job = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert job.returncode and "inconsistent tensor size" in job.stderr, job.stderr
    return len((job.stdout + job.stderr).splitlines())


def measure():
    counts = {name: lines(*job) for name, job in JOBS.items()}
    ours = counts.pop("onemesh")
    name = "Lines printed for one error on 4 ranks"
    return [harness.Result(name, peer, [ours], [theirs], unit="") for peer, theirs in counts.items()]


if __name__ == "__main__":
    harness.main(measure)
