"""Global tensors on 2 ranks: conversions against DTensor's, and MobileNetV2 against `run.model` and DDP."""

import copy
import functools
import logging
import sys
import warnings
from pathlib import Path

import harness
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import onemesh as om

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "global_tensors"))
import mobilenet_v2

RANKS = 2
B, P, S = om.sbp.broadcast, om.sbp.partial_sum, om.sbp.split
# DTensor has no conversion to a partial sum.
CONVERSIONS = [(S(0), B), (S(1), B), (S(0), S(1)), (B, S(0)), (P, B), (P, S(0))]
# Shape, and calls per round. The second does not divide.
SHAPES = [((64, 64), 100), ((1023, 1023), 8)]


def conversions():
    placement, results = om.placement("cpu"), []
    for (shape, repeat), (source, target) in ((size, pair) for size in SHAPES for pair in CONVERSIONS):
        ours = om.randn(shape, placement=placement, sbp=source)
        theirs = DTensor.from_local(
            ours.to_local().clone(), ours.device_mesh, ours.placements, shape=ours.shape, stride=ours.stride()
        )
        contenders = {
            "ours": functools.partial(om.to_global, ours, placement, target),
            "theirs": functools.partial(theirs.redistribute, placements=[om.sbp.to_dtensor(target)]),
        }
        torch.testing.assert_close(*(convert().to_local() for convert in contenders.values()))
        times = harness.interleave(contenders, repeat=repeat, settle=dist.barrier)
        name = f"{source} to {target}, {shape[0]} x {shape[1]}"
        results.append(harness.Result(name, "DTensor", times["ours"], times["theirs"], target=1.1))
    return results


def mobilenet(width, rows, size):
    om.add_methods()
    placement = om.placement("cpu")
    batch = next(mobilenet_v2.batches(rows, size, 1))
    images, labels = (part.tensor_split(RANKS)[om.global_tensor.rank()] for part in batch)
    network = mobilenet_v2.mobilenet_v2(width=width)
    laid_out = copy.deepcopy(network).to_global(placement, B)
    ddp = DistributedDataParallel(copy.deepcopy(network))

    with om.Run(device="cpu") as run:
        placed = run.model(network)
        sgd = {
            model: torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
            for model in (laid_out, ddp, placed)
        }

        def run_step():
            x, y = run.split(batch)
            sgd[placed].zero_grad()
            run.backward(F.cross_entropy(placed(x), y))
            sgd[placed].step()

        def ddp_step():
            with run.using(None):
                sgd[ddp].zero_grad()
                F.cross_entropy(ddp(images), labels).backward()
                sgd[ddp].step()

        def global_step():
            with run.using(None):
                mobilenet_v2.train_step(laid_out, sgd[laid_out], images, labels, placement)

        contenders = {"global": global_step, "run": run_step, "ddp": ddp_step}
        times = harness.interleave(contenders, rounds=7, settle=dist.barrier)
    name = f"MobileNetV2 step, width {width}, {rows} images of {size} x {size}"
    return [
        harness.Result(name, "`run.model`", times["global"], times["run"], target=1.5),
        harness.Result(name, "DDP, with BatchNorm per rank", times["global"], times["ddp"]),
    ]


def on_rank():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "this optimizer updates a tensor that belongs to no placed model")
    logging.disable(logging.WARNING)  # DTensor's note that gloo has no all-to-all
    return conversions() + mobilenet(1.0, 32, 64) + mobilenet(0.25, 32, 32)


def measure():
    return om.launch(on_rank, RANKS)[0]


if __name__ == "__main__":
    harness.main(measure)
