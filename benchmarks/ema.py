"""`EMA.update` on one thread, against ema-pytorch on its fastest path (`use_foreach=True`)."""

import harness
import torch
from ema_pytorch import EMA as PeerEMA
from torch import nn

import onemesh as om


def compare(name: str, layers: int, width: int, repeat: int, target: float) -> harness.Result:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    ours = om.EMA(model, 0.999)
    theirs = PeerEMA(model, beta=0.999, update_after_step=0, update_every=1, use_foreach=True)
    for _ in range(3):  # its first updates only copy
        theirs.update()
    seconds = harness.interleave({"ours": ours.update, "theirs": theirs.update}, rounds=21, repeat=repeat)
    return harness.Result(name, "ema-pytorch", seconds["ours"], seconds["theirs"], target)


def measure() -> list[harness.Result]:
    torch.set_num_threads(1)
    return [
        compare("EMA update, 600 small tensors", 300, 32, 10, 0.1),
        compare("EMA update, 40M weights", 40, 1000, 3, 1.0),
    ]


if __name__ == "__main__":
    harness.main(measure)
