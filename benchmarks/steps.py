"""The time of a training step with AdamW, and of keyed dropout."""

import gc
import itertools
import os
import time

import harness
import peers
import torch
import torch.nn.functional as F
import workloads

import onemesh as om

ROUNDS = int(os.environ.get("ROUNDS", 11))


def seconds_per_step(runtime, workload, warm, steps, with_loader):
    torch.manual_seed(0)
    with runtime(*workload()) as trainer:
        opt = torch.optim.AdamW(trainer.model.parameters())
        batches = itertools.chain.from_iterable(itertools.repeat(trainer.loader))
        batch = next(batches)
        for number in range(warm + steps):
            if number == warm:
                gc.collect()
                peers.settle()
                start = time.perf_counter()
            workloads.step(trainer, opt, *(next(batches) if with_loader else batch))
        peers.settle()
        return (time.perf_counter() - start) / steps


def in_turns(runtimes, *settings):
    """Each runtime sets up and trains anew in every round, in an order that turns."""
    seconds = [[] for _ in runtimes]
    for number in range(ROUNDS):
        for turn in range(len(runtimes)):
            which = (number + turn) % len(runtimes)
            seconds[which].append(seconds_per_step(runtimes[which], *settings))
    return seconds


def compare(name, ranks, ours, targets, workload, warm, steps, with_loader=False):
    if os.environ.get("ONLY", "") not in name:
        return []
    mine, *others = om.launch(in_turns, ranks, [ours, *targets], workload, warm, steps, with_loader)[0]
    return [
        harness.Result(name, peers.NAMES[peer], mine, theirs, target)
        for (peer, target), theirs in zip(targets.items(), others, strict=True)
    ]


def dropout():
    x = torch.ones(16, 128, 1024, device="cpu")
    seconds = {"ours": [], "theirs": []}
    for _ in range(ROUNDS):
        seconds["theirs"] += harness.interleave({"": lambda: F.dropout(x, 0.1)}, rounds=1, repeat=5)[""]
        with om.Run(device="cpu") as run:
            run.split(x)
            seconds["ours"] += harness.interleave({"": lambda: F.dropout(x, 0.1)}, rounds=1, repeat=5)[""]
    return harness.Result(
        "Keyed dropout, 2M elements, CPU", "F.dropout", seconds["ours"], seconds["theirs"], 1.0
    )


def measure():
    others = {peers.accelerate: 1.0, peers.fabric: 1.0}
    small, large = (workloads.mlp, 20, 200), (workloads.transformer, 4, 4)
    return [
        *compare("Step, MLP, 2 ranks", 2, peers.onemesh, {peers.ddp: 1.0, **others}, *small),
        *compare("Step with loader, MLP, 2 ranks", 2, peers.onemesh, {peers.ddp: None}, *small, True),
        *compare("Step, 10M transformer, 2 ranks", 2, peers.onemesh, {peers.ddp: 1.05, **others}, *large),
        *compare(
            "Step, GPT-2 with dropout, 2 ranks", 2, peers.onemesh, {peers.ddp: 1.05}, workloads.gpt2, 4, 4
        ),
        *compare(
            "Step, MobileNetV2, 2 ranks",
            2,
            peers.onemesh,
            {peers.ddp: 1.3, **dict.fromkeys(others)},
            workloads.mobilenet,
            4,
            2,
        ),
        *compare("Step, sharded transformer, 2 ranks", 2, peers.onemesh_sharded, {peers.fsdp2: 1.05}, *large),
        *compare("Step, MLP, 1 rank", 1, peers.onemesh, {peers.plain: 1.05}, *small),
        *compare("Step, 10M transformer, 1 rank", 1, peers.onemesh, {peers.plain: 1.05}, *large),
        *om.launch(dropout, 1),
    ]


if __name__ == "__main__":
    harness.main(measure)
