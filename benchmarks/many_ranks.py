"""What a rank handles in a job of 1,024, against one of 8. The other ranks are simulated.

The state is Llama 70B's, sharded, with AdamW and an EMA. A real save and load on two ranks, of a model with
its names and tiny tensors, give the manifest's entries and the messages between ranks. The real code then
writes the manifest and the tables of data files whose tensors are holes, and reads them as one rank would.
"""

import json
import pickle
import tempfile
import time
from pathlib import Path
from unittest import mock

import harness
import torch
from torch import nn

import onemesh as om
from onemesh._torch.local_parts import Part
from onemesh._util.gc_pause import uncollected
from onemesh.job.comm import tree
from onemesh.job.monitor.diagnosis import Diagnosis
from onemesh.job.monitor.status import CALL, LoggedCall, Status, encode
from onemesh.state.checkpoint import manifest, strict_json, tensor_io, version_2
from onemesh.state.checkpoint.grids import RankBlocks
from onemesh.state.storage import disk
from onemesh.state.storage.disk import Disk

FEW, MANY = 8, 1024
LAYER = {
    **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (8192, 8192)),
    **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (1024, 8192)),
    **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (28672, 8192)),
    **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (8192,)),
    "mlp.down_proj": (8192, 28672),
}
SHAPES = {f"model.layers.{at}.{name}": shape for at in range(80) for name, shape in LAYER.items()}
SHAPES |= {"model.embed_tokens": (128256, 8192), "model.norm": (8192,), "lm_head": (128256, 8192)}


def in_miniature(folder: Path) -> dict[str, list[int]]:
    """For each call, the bytes of the messages that this rank sends."""
    run, model = om.Run(device="cpu"), nn.Module()
    for name in SHAPES:
        module = model
        for part in name.split("."):
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.weight = nn.Parameter(torch.ones(1))
        module.weight.grad = torch.ones(1)
    state = {"model": model, "opt": torch.optim.AdamW(model.parameters()), "ema": om.EMA(model)}
    state["opt"].step()
    sent, real = {}, tree.Channel.send
    for name, call in {
        "save": lambda: run.save(folder, state, keep=1),
        "load": lambda: run.load(folder, state),
    }.items():
        sizes = sent[name] = []

        def send(post, messages, sizes=sizes):
            sizes += [max(len(data) + 8, tree._SLOT) for _, data in messages]
            real(post, messages)

        with mock.patch.object(tree.Channel, "send", send):
            call()
    return sent


def block(shape: tuple[int, ...], rank: int, size: int) -> tuple:
    """FSDP's share of a tensor, if any. Rank 0 has the optimizer's counters."""
    if not shape:
        return () if rank else (((), ()),)
    rows = -(-shape[0] // size)
    length = min(rows, shape[0] - rank * rows)
    return (((rank * rows, *[0] * len(shape[1:])), (length, *shape[1:])),) if length > 0 else ()


class SparseDisk(Disk):
    """Writes a data file's header, run state and checksums, and leaves a hole for each other piece."""

    def write(self, chunks, size):
        def pieces(view):
            yield from [(view, Hole(view.nbytes))] if view.is_meta else real(view)

        real = tensor_io.chunks
        with mock.patch.object(tensor_io, "chunks", pieces), self.path.open("wb") as file:
            for chunk in chunks():
                file.seek(chunk.length, 1) if isinstance(chunk, Hole) else file.write(chunk)


class Hole(bytes):
    def __new__(cls, length):
        hole = super().__new__(cls)
        hole.length = length
        return hole


@uncollected()  # as a real save and load are
def simulate(small: Path, sent: list[dict], size: int, folder: Path) -> dict[str, float]:
    """The bytes of metadata at the rank with the most neighbours in the tree, rank 0 aside."""
    rank = max(range(1, size), key=lambda each: len(tree.neighbours(each, size)[1]))
    neighbours = len(tree.neighbours(rank, size)[1]) + 1
    found = manifest.read(Disk(small))
    shapes = {
        name: SHAPES[weight_of(name)] if stored.shape else ()
        for name, stored in found.catalog.tensors.items()
    }
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    run_state, receipts = found.catalog.run_state(1), {}
    own = {n: torch.zeros(s.shape, dtype=s.dtype) for n, s in found.catalog.tensors.items() if n[0] == "@"}
    for writer in (0, rank):
        parts = {
            name: [
                Part(at, torch.empty(lengths, device="meta")) for at, lengths in block(shape, writer, size)
            ]
            for name, shape in shapes.items()
        }
        file = version_2.DataFile(tensors, parts)
        file.add_run_state(run_state, own)
        receipts[writer] = file.write(SparseDisk(folder / version_2.data_name(writer)))
    everyone = []
    for writer in range(size):
        mine = {shape: block(shape, writer, size) for shape in set(shapes.values())}
        shares = RankBlocks.of([mine[shape] for shape in shapes.values()])
        everyone.append(receipts.get(writer) or receipts[rank]._replace(shares=shares))
    start = time.perf_counter()
    contents = manifest.dumps(found.entries, [], version_2.join(file.described, everyone))
    seconds = time.perf_counter() - start
    (folder / manifest.NAME).write_bytes(contents)

    read, real = [], disk._Descriptors.fill

    def fill(reading, wanted):
        read.extend(len(each.memory) for each in wanted)
        real(reading, wanted)

    with mock.patch.object(disk._Descriptors, "fill", fill):
        start = time.perf_counter()
        catalog = manifest.read(Disk(folder)).catalog
        catalog.stretches(version_2.data_name(rank), shapes)
        catalog.run_state(rank)
        for name, shape in shapes.items():
            for corner, lengths in block(shape, rank if shape else 0, size):
                [_] = catalog.tensors[name].near(corner, lengths)
        reading = time.perf_counter() - start
    table = receipts[rank].file
    written = table["header_size"] + 8 * table["pieces"] + file.views[version_2.RUN].nbytes
    # What rank 1 sent, but for its receipt, goes up each edge of the tree, and what rank 0 sent goes down.
    edge = {call: sum(sent[0][call]) + sum(sent[1][call]) for call in ("save", "load")}
    edge["save"] -= max(sent[1]["save"])
    return {
        "save": (written + len(pickle.dumps(receipts[rank])) + neighbours * edge["save"]) / 1024,
        "load": (sum(read) + neighbours * edge["load"]) / 1024,
        "manifest": len(contents) / 2**20,
        "reading": reading,
        "joining": seconds,
    }


def weight_of(name: str) -> str:
    return next(part for part in name.split("/") if part.endswith(".weight")).removesuffix(".weight")


def review(size: int) -> float:
    """The seconds that one diagnosis takes, with all ranks but the first waiting in one call."""
    calls = [LoggedCall("", number, "backward", "train.py:40") for number in range(64)]
    waiting = {"inside": CALL, "calls": calls, "waiting": calls[-1], "counts": {"": 63}, "stack": ["x"] * 9}
    posts = json.loads(encode([Status(rank, beat=1, **(waiting if rank else {})) for rank in range(size)]))
    statuses, diagnosis = list(map(Status.of, posts)), Diagnosis()
    for second in range(5):
        statuses[0].work += 1
        start = time.perf_counter()
        assert diagnosis.review(statuses, second) is None
    return time.perf_counter() - start


def measure() -> list[harness.Result]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        sent, figures = om.launch(in_miniature, 2, root / "small"), []
        for size in (MANY, FEW):
            (root / str(size)).mkdir()
            figures.append(simulate(root / "small" / "checkpoint-000001", sent, size, root / str(size)))
    many, few = figures
    peer, limit = f"{FEW} ranks", strict_json.MAX_BYTES / 2**20
    return [
        harness.Result("Metadata of a rank in a save", peer, [many["save"]], [few["save"]], 2, "KiB"),
        harness.Result("Metadata of a rank in a load", peer, [many["load"]], [few["load"]], 2, "KiB"),
        harness.Result("The manifest", "its limit", [many["manifest"]], [limit], 1, "MiB"),
        harness.Result("A rank's time to find its pieces", peer, [many["reading"]], [few["reading"]]),
        harness.Result("Rank 0's time to make the manifest", peer, [many["joining"]], [few["joining"]]),
        harness.Result("One diagnosis, where it is made", peer, [review(MANY)], [review(FEW)]),
    ]


if __name__ == "__main__":
    harness.main(measure)
