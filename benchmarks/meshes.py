"""A Llama step on three meshes, against one written by hand; and six models on four, against one rank."""

import contextlib
import copy
import sys
import time
import warnings
import weakref
from pathlib import Path

import harness
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import onemesh as om

ROWS, LENGTH, ROUNDS = 8, 64, 5
CONFIG = hf.LlamaConfig(
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=704,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    use_cache=False,
)
MESHES = {"tensor=2": 2, "shard=2,tensor=2": 4, "replicate=2,shard=2": 4, "replicate=2,shard=2,tensor=2": 8}


def tokens(mesh=""):
    return torch.randint(
        1024, (1, 2048) if "context" in mesh else (ROWS, LENGTH), generator=torch.Generator().manual_seed(0)
    )


@contextlib.contextmanager
def ours(mesh, precision="fp32"):
    with om.Run(device="cpu", mesh=mesh, precision=precision) as run:
        model = run.model(hf.LlamaForCausalLM(CONFIG), shard=True)
        opt, batches = (
            torch.optim.AdamW(model.parameters()),
            run.loader(list(tokens(mesh)) * 7, len(tokens(mesh))),
        )
        batches = iter(batches)

        def step():
            ids = next(batches)
            opt.zero_grad()
            model(ids, labels=ids).loss.backward()
            opt.step()

        yield step


@contextlib.contextmanager
def by_hand(mesh):
    names = tuple(axis.partition("=")[0] for axis in mesh.split(","))
    devices = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    model, shards, share = hf.LlamaForCausalLM(CONFIG), devices, tokens().chunk(4)[dist.get_rank()]
    if "tensor" in names:
        shards, share = devices["shard"], tokens().chunk(2)[devices["shard"].get_local_rank()]
        plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
        parallelize_module(
            model, devices["tensor"], plan | {"lm_head": ColwiseParallel(output_layouts=Replicate())}
        )
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=shards)
    opt = torch.optim.AdamW(model.parameters())

    def step():
        opt.zero_grad()
        loss = model(share, labels=share).loss
        loss.backward()
        dist.all_reduce(loss.detach())  # to log it
        opt.step()

    yield step


def swapped(x, scattered, gathered):
    """From all of the dim `scattered` and a part of `gathered`, to the reverse."""
    pieces = torch.stack(x.chunk(dist.get_world_size(), scattered))
    return torch.cat(all_to_all_single(torch.empty_like(pieces), pieces).unbind(), gathered)


def attend_by_heads(module, query, key, value, mask, scaling=None, **_):
    given = (swapped(x, 1, 2) for x in (query, key, value))
    result = F.scaled_dot_product_attention(*given, is_causal=True, scale=scaling, enable_gqa=True)
    return swapped(result, 2, 1).transpose(1, 2).contiguous(), None


@contextlib.contextmanager
def ulysses(mesh):
    hf.AttentionInterface.register("by_heads", attend_by_heads)
    model, ids = hf.LlamaForCausalLM(copy.deepcopy(CONFIG)), tokens(mesh)
    model.set_attn_implementation("by_heads")
    whole = ids, F.pad(ids[:, 1:], (0, 1), value=-100), torch.arange(ids.shape[1])[None]
    inputs, labels, positions = (x.chunk(dist.get_world_size(), 1)[dist.get_rank()] for x in whole)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    opt = torch.optim.AdamW(model.parameters())

    def step():
        opt.zero_grad()
        loss = F.cross_entropy(model(inputs, position_ids=positions).logits[0], labels[0], reduction="sum")
        (loss * dist.get_world_size() / (ids.numel() - 1)).backward()
        dist.all_reduce(loss.detach())  # to log it
        opt.step()

    yield step


def cost(contender, *args):
    """Seconds and MiB sent per step. onemesh changes torch, so each contender is set up anew."""
    with contender(*args) as step:
        for _ in range(4):
            step()
        dist.barrier()
        start, sent = time.perf_counter(), psutil.Process().io_counters().write_chars
        for _ in range(3):
            step()
        dist.barrier()
        return (time.perf_counter() - start) / 3, (
            psutil.Process().io_counters().write_chars - sent
        ) / 3 / 2**20


class Tensors(TorchDispatchMode):
    """Adds up, after each operator, the memory of all living tensors that some operator has touched."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a wrapper comes back with the tensors in it
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, result)):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
                self.storages.add(tensor.untyped_storage())
        self.most = max(self.most, sum(storage.nbytes() for storage in list(self.storages)))
        return result


def peak(contender, *args):
    """How many MiB of tensors a steady step has at most, with the model and its optimizer."""
    with contender(*args) as step:
        for _ in range(4):
            step()
        with Tensors() as tensors:
            step()
            step()
    return tensors.most / 2**20


def compare(mesh):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    contenders = ours, ulysses if "context" in mesh else by_hand
    rounds = [[cost(contender, mesh) for contender in contenders] for _ in range(ROUNDS)]
    return rounds, [peak(contender, mesh) for contender in contenders]


def costs():
    results = []
    for mesh in ("shard=2,tensor=2", "replicate=2,shard=2", "context=2"):
        ranks, leeway = om.launch(compare, 2 ** mesh.count("="), mesh), 0.05 * ("context" in mesh)
        seconds = [[each[who][0] for each in ranks[0][0]] for who in (0, 1)]
        sent = [[sum(rounds[-1][who][1] for rounds, _ in ranks)] for who in (0, 1)]
        memory = [[max(peaks[who] for _, peaks in ranks)] for who in (0, 1)]
        results += [
            harness.Result(f"Llama step, `{mesh}`", "by hand", *seconds, 1.05 + leeway),
            harness.Result(f"Sent per step by all ranks, `{mesh}`", "by hand", *sent, 1.0 + leeway, "MiB"),
            harness.Result(f"Peak of tensors per rank, `{mesh}`", "by hand", *memory, 1.0, "MiB"),
        ]
    return results


def distances():
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import ranks
    import transformer_zoo as zoo

    def train(mesh):
        found = []
        for make in zoo.TOLERANCES:
            with ranks.float64(), om.Run(device="cpu", mesh=mesh) as run:
                found.append(zoo.trained(run, make))
        return found

    expected, results = train(None), []
    for mesh, count in MESHES.items():
        worlds = om.launch(train, count, mesh)
        for limit, which in (1e-9, "Four transformers"), (1e-6, "Llama and T5, whose norms are in float32,"):
            worst = max(
                ranks.distance(*pair)
                for found in worlds
                for tolerance, *parts in zip(zoo.TOLERANCES.values(), found, expected, strict=True)
                for pair in zip(*parts, strict=True)
                if tolerance == limit
            )
            name = f"{which} on `{mesh}`: the furthest from one rank"
            results.append(harness.Result(name, "allowed", [worst], [limit], 1.0, "distance"))
    return results


def measure():
    return [*costs(), *distances()]


if __name__ == "__main__":
    harness.main(measure)
