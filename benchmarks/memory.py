"""A rank's peak memory, and what a sharded model's state takes."""

import harness
import peers
import psutil
import torch
import workloads

import onemesh as om


def peak_resident():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def train(runtime):
    """In MiB: how far memory rose above its level before the model, and the training state's storage."""
    torch.optim.AdamW([torch.zeros(1)])  # its imports are no runtime's doing
    peers.join()
    with open("/proc/self/clear_refs", "w") as marks:
        marks.write("5")  # forget the peak so far
    before = psutil.Process().memory_info().rss
    torch.manual_seed(0)
    with runtime(*workloads.transformer()) as trainer:
        opt = torch.optim.AdamW(trainer.model.parameters())
        for _, batch in zip(range(5), trainer.loader, strict=False):
            workloads.step(trainer, opt, *batch)
        peak = torch.cuda.max_memory_allocated() if peers.on_gpus() else peak_resident() - before
        tensors = [t for p in trainer.model.parameters() for t in (p, p.grad, *opt.state[p].values())]
        storages = [(t.to_local() if hasattr(t, "to_local") else t).untyped_storage() for t in tensors]
        return peak / 2**20, sum(
            {storage.data_ptr(): storage.nbytes() for storage in storages}.values()
        ) / 2**20


def largest(runtime, ranks):
    return [max(figures) for figures in zip(*om.launch(train, ranks, runtime), strict=True)]


def measure():
    runtimes = peers.onemesh, peers.ddp, peers.accelerate, peers.fabric
    import accelerate  # noqa: F401  # before the ranks start, so that no import counts
    import lightning.fabric  # noqa: F401

    rounds = [[largest(runtime, 2)[0] for runtime in runtimes] for _ in range(3)]
    ours, *others = map(list, zip(*rounds, strict=True))
    name = "Peak memory per rank, 10M transformer, 2 ranks"
    results = [
        harness.Result(name, peers.NAMES[peer], ours, theirs, 1.0 if peer is peers.ddp else None, "MiB")
        for peer, theirs in zip(runtimes[1:], others, strict=True)
    ]
    sharded, whole = largest(peers.onemesh_sharded, 4)[1], largest(peers.onemesh, 4)[1]
    name = "Weights, gradients and Adam state per rank, sharded over 4"
    return [*results, harness.Result(name, "unsharded", [sharded], [whole], 0.30, "MiB")]


if __name__ == "__main__":
    harness.main(measure)
