"""Collectives and host reads in a steady step, on two virtual GPUs. They are counted, not timed."""

import harness
import peers
import torch
import workloads
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile

import onemesh as om

STEPS = 3
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "nonzero"}


class HostReads(TorchFunctionMode):
    """Counts the calls by which Python waits for a value on a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in READS and args[0].is_cuda
        return function(*args, **(kwargs or {}))


def count(runtime, workload):
    peers.GPUS = torch.cuda.device_count()
    torch.manual_seed(0)
    with runtime(*workload()) as trainer:
        opt, batches = torch.optim.SGD(trainer.model.parameters()), iter(trainer.loader)

        def steps(n):
            for _ in range(n):
                x, y = next(batches)
                workloads.step(trainer, opt, x, y)

        steps(4)
        with profile(activities=[ProfilerActivity.CPU]) as trace, HostReads() as reads:
            steps(STEPS)
    # A small exchange between two hosts is a send and a receive.
    calls = sum(event.name.startswith("c10d::") and "recv" not in event.name for event in trace.events())
    return calls / STEPS, reads.count / STEPS


def measure():
    results = []
    for name, workload in (("MLP", workloads.mlp), ("10M transformer", workloads.transformer)):
        with om.testing.virtual_gpus(2):
            ours, theirs = (
                om.launch(count, 2, runtime, workload)[0] for runtime in (peers.onemesh, peers.ddp)
            )
        targets = (theirs[0] + 1) / theirs[0], 1.0  # the mean may add one small collective
        for what, mine, other, target in zip(
            ("Collectives", "Host reads"), ours, theirs, targets, strict=True
        ):
            results.append(
                harness.Result(f"{what} per step, {name}, token mean", "DDP", [mine], [other], target, "")
            )
    return results


if __name__ == "__main__":
    harness.main(measure)
