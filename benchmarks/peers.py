"""One training loop, written for each runtime as its own documentation advises.

Each is a context manager that takes a model, a data set and the global batch size, and gives a `Trainer`.
Only one is open at a time, so that none pays for another's hooks.
"""

import contextlib
import dataclasses
import logging
import os
import warnings
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import onemesh as om
from onemesh.job.comm import gloo_threads

warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # of views, which nothing here changes in place
GPUS = torch.cuda.device_count()


@dataclasses.dataclass
class Trainer:
    model: torch.nn.Module
    loader: Iterable
    backward: Callable = torch.Tensor.backward


def on_gpus():
    return int(os.environ.get("WORLD_SIZE", 1)) <= GPUS


def join():
    """This rank's device, with the default process group made."""
    device = torch.device("cpu")
    if on_gpus():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if on_gpus() else "gloo")
        # onemesh does this for its own groups, and it is worth a quarter of a small step on a busy machine.
        gloo_threads.defer(gloo_threads.gloo_threads())
    return device


def settle():
    """Wait for the GPU and for the other ranks."""
    if on_gpus():
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()


class OnDevice:
    def __init__(self, loader, device):
        self.loader, self.device = loader, device

    def __iter__(self):
        return ([tensor.to(self.device, non_blocking=True) for tensor in batch] for batch in self.loader)


def own_rows(dataset, batch_size, device):
    sampler = DistributedSampler(dataset, shuffle=False)
    loader = DataLoader(dataset, batch_size // dist.get_world_size(), sampler=sampler, pin_memory=on_gpus())
    return OnDevice(loader, device)


@contextlib.contextmanager
def onemesh(model, dataset, batch_size, shard=False):
    with om.Run(device=join().type) as run:
        yield Trainer(run.model(model, shard=shard), run.loader(dataset, batch_size))


def onemesh_sharded(model, dataset, batch_size):
    return onemesh(model, dataset, batch_size, shard=True)


@contextlib.contextmanager
def plain(model, dataset, batch_size):
    device = join()
    yield Trainer(model.to(device), OnDevice(DataLoader(dataset, batch_size), device))


@contextlib.contextmanager
def ddp(model, dataset, batch_size):
    device = join()
    yield Trainer(DistributedDataParallel(model.to(device)), own_rows(dataset, batch_size, device))


@contextlib.contextmanager
def fsdp2(model, dataset, batch_size):
    device = join()
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.layers:
        fully_shard(block, mesh=mesh)
    yield Trainer(fully_shard(model, mesh=mesh), own_rows(dataset, batch_size, device))


@contextlib.contextmanager
def accelerate(model, dataset, batch_size):
    from accelerate import Accelerator, DataLoaderConfiguration

    join()
    accelerator = Accelerator(
        cpu=not on_gpus(), dataloader_config=DataLoaderConfiguration(split_batches=True)
    )
    model, loader = accelerator.prepare(model, DataLoader(dataset, batch_size))
    yield Trainer(model, loader, accelerator.backward)


@contextlib.contextmanager
def fabric(model, dataset, batch_size):
    from lightning.fabric import Fabric

    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    device, ranks = join(), dist.get_world_size()
    runtime = Fabric(accelerator=device.type, devices=ranks, strategy="ddp")
    runtime.launch()
    loader = runtime.setup_dataloaders(DataLoader(dataset, batch_size // ranks))
    yield Trainer(runtime.setup_module(model), loader, runtime.backward)


NAMES = {
    onemesh: "onemesh",
    onemesh_sharded: "onemesh",
    plain: "plain PyTorch",
    ddp: "DDP",
    fsdp2: "FSDP2",
    accelerate: "Accelerate",
    fabric: "Fabric",
}
