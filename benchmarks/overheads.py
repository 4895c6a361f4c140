"""What a step costs the host, which is what a job on GPUs feels, and what logging adds to it."""

import contextlib
import itertools
import tempfile
from unittest import mock

import harness
import peers
import torch
import torch.distributed as dist
import workloads
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import TensorDataset

import onemesh as om
from onemesh.job.comm.group import Job
from onemesh.job.environment import Identity

ROUNDS = 15


def small_layers():
    """So small that the arithmetic takes no time."""
    layers = [nn.Linear(8, 8) for _ in range(200)]
    return nn.Sequential(*layers), TensorDataset(torch.randn(8, 8), torch.randint(8, (8,))), 8


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=32, use_cache=False))
    return model, TensorDataset(torch.randint(32, (4, 8)), torch.randint(32, (4, 8))), 4


class Lonely(Job):
    """Rank 0 of two, whose collectives move nothing, and whose peer says what it says."""

    def fold(self, value, merge, kind, cause=None):
        return merge([value, value])

    def start_sum(self, tensor, kind):
        return super().start_sum(tensor.mul_(2), kind)


@contextlib.contextmanager
def onemesh_alone(model, dataset, batch_size):
    job = Lonely(Identity(0, 2, 0, 2), torch.device("cpu"), dist.group.WORLD, dist.group.WORLD)
    with mock.patch("onemesh.run.join", lambda *_: job), om.Run(device="cpu") as run:
        yield peers.Trainer(run.model(model), run.loader(dataset, batch_size))


def averaged(state, bucket):
    """What DDP does by default. The fake group's own futures hold no tensor."""
    dist.all_reduce(bucket.buffer().div_(2))
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


@contextlib.contextmanager
def ddp_alone(model, dataset, batch_size):
    with mock.patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"):
        model = DistributedDataParallel(model)
    model.register_comm_hook(None, averaged)
    yield peers.Trainer(model, peers.own_rows(dataset, batch_size, "cpu"))


def in_turns(runtimes, workload, steps, with_loader=False):
    seconds = [[] for _ in runtimes]
    for number, turn in itertools.product(range(ROUNDS), range(len(runtimes))):
        which = (number + turn) % len(runtimes)
        with runtimes[which](*workload()) as trainer:
            opt = torch.optim.AdamW(trainer.model.parameters(), foreach=True)
            batches = itertools.chain.from_iterable(itertools.repeat(trainer.loader))
            batch = next(batches)

            def step(trainer=trainer, opt=opt, batches=batches, batch=batch):
                workloads.step(trainer, opt, *(next(batches) if with_loader else batch))

            seconds[which] += harness.interleave({"": step}, 1, steps)[""]
    return seconds


def compiled(runtime, workload, steps):
    """The seconds of each round. The model is one graph, and is compiled once."""
    torch.compiler.reset()
    model, *data = workload()
    model.compile(fullgraph=True)
    with runtime(model, *data) as trainer, torch._dynamo.config.patch(optimize_ddp=False):
        opt = torch.optim.AdamW(trainer.model.parameters(), foreach=True)
        batch = next(batches := iter(trainer.loader))
        seconds = harness.interleave({"": lambda: workloads.step(trainer, opt, *batch)}, ROUNDS, steps)[""]
        batches.close()
        return seconds


def host_times():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    runtimes = onemesh_alone, ddp_alone
    sizes = {"MLP": (1.1, workloads.mlp, 70), "200 small layers": (1.25, small_layers, 9)}
    sizes["a tiny Llama of 32 layers"] = 1.3, tiny_llama, 3
    results = [
        harness.Result(f"Host time of a step, {name}", "DDP", *in_turns(runtimes, *rest), target)
        for name, (target, *rest) in sizes.items()
    ]
    turns = [compiled(runtime, tiny_llama, 5) for runtime in (*runtimes, *runtimes[::-1])]
    return [
        *results,
        harness.Result("The same, compiled", "DDP", turns[0] + turns[3], turns[1] + turns[2], 1.05),
    ]


@contextlib.contextmanager
def logging(model, dataset, batch_size):
    with tempfile.TemporaryDirectory() as folder, om.Run(device="cpu") as run:
        log, steps = run.logger(folder), itertools.count()

        def logged(loss):
            loss.backward()
            log(next(steps), loss=loss, rate=0.001)

        yield peers.Trainer(run.model(model), run.loader(dataset, batch_size), logged)


def additions():
    usual, logged = in_turns([peers.onemesh, logging], workloads.mlp, 100, True)
    return [
        harness.Result("Step with loader, MLP, 1 rank, logging each step", "not logging", logged, usual, 1.02)
    ]


def measure():
    return [*om.launch(host_times, 1)[0], *om.launch(additions, 1)[0]]


if __name__ == "__main__":
    harness.main(measure)
