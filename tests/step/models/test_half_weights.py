"""Under autocast, weights are gathered in half precision, and one rank's numbers do not change."""

import functools

import torch
import torch.nn.functional as F
from ranks import distance, error_of, whole
from torch import nn

import onemesh as om
from onemesh._torch.patches import Patches


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 64), nn.Linear(64, 8)
        self.router, self.attention = nn.Linear(8, 1), nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = x.to(self.up.weight.dtype).to(next(self.down.parameters()).dtype)
        with torch.autocast("cpu", enabled=False):
            gate = self.router(x)
        return x + gate * self.down(F.gelu(self.up(self.norm(x)))) + self.attention(x, 2 * x, 3 * x)[0]


def _step(precision):
    with om.Run(device="cpu", precision=precision) as run, Patches() as patches:
        model = run.model(nn.Sequential(*(Block() for _ in range(4))), shard=True)
        sent, kept, most = [], [], [0]

        def gather(original, output, *args, **kwargs):
            sent.append(output.nbytes)
            return original(output, *args, **kwargs)

        def keep(tensor):
            if tensor.shape == (8, 64) and type(tensor) is torch.Tensor:  # as `up` saves its weight
                kept.append(tensor.untyped_storage())
            return tensor

        def count(tensor):
            most[0] = max(most[0], sum(storage.size() > 0 for storage in kept))
            return tensor

        name = (
            "all_gather_single"
            if hasattr(torch.distributed, "all_gather_single")
            else "all_gather_into_tensor"
        )
        patches.wrap(torch.distributed, name, gather)
        x = torch.randn(1, 3, 8, requires_grad=True)  # every rank has the same row, so nothing is reordered
        with torch.autograd.graph.saved_tensors_hooks(keep, count):
            output = model(x)
        run.backward(output.square().mean())
        return [output.detach(), *(whole(p.grad) for p in model.parameters())], sum(sent), most[0]


def _refusals():
    said = []
    with om.Run(device="cpu", precision="bf16") as run:
        for through_data in (False, True):

            @torch.no_grad()
            def write(layer, _, through_data=through_data):
                (layer.weight.data[0] if through_data else layer.weight).zero_()

            model = run.model(nn.Linear(2, 2), shard=True)
            model.register_forward_pre_hook(write)
            said.append(error_of(lambda model=model: model(torch.ones(2))))
    return said


@functools.cache
def sharded():
    return om.launch(lambda: {"fp32": _step("fp32"), "bf16": _step("bf16"), "refusals": _refusals()}, 2)[0]


def test_a_write_to_a_rounded_weight_is_refused():
    assert ["changes a half-precision" in said for said in sharded()["refusals"]] == [True, True]


def test_the_numbers_are_those_of_one_rank():
    expected, _, _ = _step("bf16")
    assert distance(sharded()["bf16"][0], expected) < 1e-6 < distance(sharded()["fp32"][0], expected)


def test_gathers_send_about_half():
    assert 0.5 < sharded()["bf16"][1] / sharded()["fp32"][1] < 0.55


def test_no_more_than_two_blocks_are_whole():
    assert 1 <= sharded()["bf16"][2] <= 2 < _step("bf16")[2]
