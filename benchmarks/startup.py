"""Start 8 ranks, join a gloo group and exit: `onemesh run` against `torchrun`, on the same script.

Also `onemesh --help`, against a process that only imports torch.
"""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

RANKS = 8
PLAIN = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
dist.destroy_process_group()
"""
WITH_RUN = """\
import onemesh as om
run = om.Run(device="cpu")
assert run.sum(1) == run.world_size
"""


def help_time() -> harness.Result:
    commands = {
        "help": [Path(sys.executable).with_name("onemesh"), "--help"],
        "torch": [sys.executable, "-c", "import torch"],
    }
    call = functools.partial(subprocess.run, check=True, capture_output=True)
    seconds = harness.interleave({name: functools.partial(call, each) for name, each in commands.items()})
    return harness.Result("`onemesh --help`", "`import torch`", seconds["help"], seconds["torch"], 0.3)


def job_times() -> list[harness.Result]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plain.py").write_text(PLAIN)
        Path(folder, "with_run.py").write_text(WITH_RUN)

        def job(*arguments: str):
            command = [sys.executable, "-m", *arguments]
            return lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)

        ours = ("onemesh", "run", "--devices", "cpu", "-n", str(RANKS))
        theirs = (
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={RANKS}",
        )
        contenders = {
            "plain": job(*ours, "plain.py"),
            "run": job(*ours, "with_run.py"),
            "torchrun": job(*theirs, "plain.py"),
        }
        seconds = harness.interleave(contenders, rounds=3)
    names = {"plain": "a plain script", "run": "a script with om.Run"}
    return [
        harness.Result(
            f"Start and end {RANKS} ranks, {name}", "torchrun", seconds[key], seconds["torchrun"], 0.35
        )
        for key, name in names.items()
    ]


def measure() -> list[harness.Result]:
    return [*job_times(), help_time()]


if __name__ == "__main__":
    harness.main(measure)
