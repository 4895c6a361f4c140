"""What a step costs the host, which is what a job on GPUs feels, and what following and logging add to it."""

import contextlib
import itertools
import tempfile
from unittest import mock

import harness
import peers
import torch
import torch.distributed as dist
import workloads
from onemesh.step.rows.following import Following
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import TensorDataset

import onemesh as om
from onemesh.job.comm.group import Job
from onemesh.job.environment import Identity
from onemesh.step.gradients import backward

ROUNDS = 15


def small_layers():
    """So small that the arithmetic takes no time."""
    layers = [nn.Linear(8, 8) for _ in range(200)]
    return nn.Sequential(*layers), TensorDataset(torch.randn(8, 8), torch.randint(8, (8,))), 8


class Lonely(Job):
    """Rank 0 of two, whose collectives move nothing, and whose peer says what it says."""

    def fold(self, value, merge, kind, cause=None):
        return merge([value, value])


@contextlib.contextmanager
def onemesh_alone(*workload):
    job = Lonely(Identity(0, 2, 0, 2), torch.device("cpu"), dist.group.WORLD, dist.group.WORLD)
    joined, summed = mock.patch("onemesh.run.join", lambda *_: job), backward._require_one_batch
    # The ranks' marks are never added up, so the check is made against this rank's own.
    checked = mock.patch.object(backward, "_require_one_batch", lambda *a: summed(*a[:3], a[2], a[4]))
    model, dataset, batch_size = workload
    with joined, checked, om.Run(device="cpu") as run:
        yield peers.Trainer(run.model(model), run.loader(dataset, batch_size), run.backward)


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
    yield peers.Trainer(model, peers.own_rows(dataset, batch_size, "cpu"), peers.plain_backward)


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


def host_times():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    return [
        harness.Result(
            f"Host time of a step, {name}", "DDP", *in_turns([onemesh_alone, ddp_alone], *rest), 1.0
        )
        for name, *rest in (("MLP", workloads.mlp, 70), ("200 small layers", small_layers, 9))
    ]


@contextlib.contextmanager
def never_following(*workload):
    with mock.patch.object(Following, "install"), peers.onemesh(*workload) as trainer:
        yield trainer


@contextlib.contextmanager
def logging(model, dataset, batch_size):
    with tempfile.TemporaryDirectory() as folder, om.Run(device="cpu") as run:
        log, steps = run.logger(folder), itertools.count()

        def logged(loss, weight):
            log(next(steps), loss=run.backward(loss, weight), rate=0.001)

        yield peers.Trainer(run.model(model), run.loader(dataset, batch_size), logged)


def additions():
    """Steps 101 to 200 of a job, of which the 128th is followed."""
    usual, unfollowed, logged = in_turns([peers.onemesh, never_following, logging], workloads.mlp, 100, True)
    return [
        harness.Result("Step with loader, MLP, 1 rank", "never following the rows", usual, unfollowed, 1.02),
        harness.Result("The same, logging each step", "not logging", logged, usual, 1.02),
    ]


def measure():
    return [*om.launch(host_times, 1)[0], *om.launch(additions, 1)[0]]


if __name__ == "__main__":
    harness.main(measure)
