"""Under autocast, weights are gathered in half precision, and one rank's numbers do not change."""

import ctypes
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from ranks import distance, error_of, on_ranks, weights, whole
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
        output.square().mean().backward()
        return [output.detach(), *(whole(p.grad) for p in model.parameters())], sum(sent), most[0]


def memory(x):
    """As a kernel sees it: by address, shape and strides."""
    floats = (ctypes.c_float * x.numel()).from_address(x.data_ptr())
    return torch.frombuffer(floats, dtype=torch.float32).as_strided(x.shape, x.stride())


class Kernel(torch.autograd.Function):
    """It takes the address from C++, as an extension does, and halves the weight before it uses it."""

    @staticmethod
    def forward(ctx, x, weight):
        assert torch._C.TensorBase.data_ptr(weight)
        ctx.save_for_backward(x, weight)
        memory(weight).mul_(0.5)
        return x.float() @ memory(weight).T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient.float() @ memory(weight), gradient.float().T @ x.float()


def _in_float32(layer, x):
    with torch.autocast("cpu", enabled=False):
        return layer(x) + layer(x[-1])


def _then(write):
    def use(layer, x):
        with torch.no_grad():
            write(layer.weight)
        return layer(x)

    return use


USES = {
    "a read through a pointer": lambda layer, x: layer(x) + memory(layer.weight.T).square().sum(0),
    "a write through a pointer": _then(lambda weight: memory(weight).clamp_(-0.25, 0.25)),
    "a write through the pointer of a view": _then(lambda weight: memory(weight[2:5]).add_(0.25)),
    "a write in place": _then(lambda weight: weight.mul_(0.75)),
    "a write through data": _then(lambda weight: weight.data[5].zero_()),
    "a write through a gathered view": _then(lambda weight: weight.data.view(-1)[3:19].zero_()),
    "a write by a function without a rule": _then(lambda weight: weight.data.cumsum_(0).mul_(0.25)),
    "a kernel in a custom function": lambda layer, x: Kernel.apply(x, layer.weight),
    "float32 on one row": _in_float32,
}


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.up, self.down = use, nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.use(self.up, x).tanh()).float()


def _uses(precision, mesh):
    """Three steps, since the first two compare the weights anyway. The last has one row."""
    results = {}
    with om.Run(device="cpu", precision=precision, mesh=mesh) as run:
        for name, use in USES.items():
            torch.manual_seed(0)
            model = nn.Sequential(Using(use), Using(use))
            run.model(model, shard=True, tensor_plan={"up": "columns", "down": "rows"})
            opt = torch.optim.SGD(model.parameters(), 0.2)
            for x in run.loader(torch.randn(7, 4), 3):
                opt.zero_grad()
                model(x).square().mean().backward()
                opt.step()
            results[name] = weights(model)
    return results


def _refusal(use, **options):
    with om.Run(device="cpu", **options) as run:
        model = run.model(Using(use), tensor_plan={"up": "columns", "down": "rows"})
        return error_of(lambda: model(torch.ones(4)))


def _refusals():
    replace = _then(lambda weight: setattr(weight, "data", 2 * weight.data))
    return [
        _refusal(lambda layer, x: layer(x) + layer.weight.data.zero_().sum(), precision="bf16"),
        _refusal(replace, mesh="tensor=2"),
    ]


def _freed():
    with om.Run(device="cpu", precision="bf16") as run:
        model = run.model(nn.Sequential(Using(USES["a write in place"])), shard=True)
        model(torch.ones(4)).sum().backward()
        alive = weakref.ref(model[0].up)
        del model
        gc.collect()
        return alive() is None


SETTINGS = [("bf16", "shard=2"), ("fp32", "tensor=2"), ("bf16", "tensor=2")]


def _all():
    uses = {each: _uses(*each) for each in SETTINGS}
    return {"fp32": _step("fp32"), "bf16": _step("bf16"), "refusals": _refusals(), "freed": _freed(), **uses}


@functools.cache
def sharded():
    return om.launch(_all, 2)[0]


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(("precision", "mesh"), SETTINGS)
def test_a_forward_may_read_and_write_its_weights_as_on_one_rank(precision, mesh, name):
    limit = 2e-3 if precision == "bf16" else 1e-6
    assert distance(sharded()[precision, mesh][name], one_rank(precision)[name]) < limit


@functools.cache
def one_rank(precision):
    return _uses(precision, None)


def test_writes_that_the_shards_cannot_keep_are_refused():
    late, replacing = sharded()["refusals"]
    assert "uses in half precision, and then changes, the weight" in late
    assert "puts another tensor in the place of the weight" in replacing


def test_a_dropped_model_is_freed():
    assert sharded()["freed"]


def test_the_numbers_are_those_of_one_rank():
    expected, _, _ = _step("bf16")
    assert distance(sharded()["bf16"][0], expected) < 1e-6 < distance(sharded()["fp32"][0], expected)


def test_gathers_send_about_half():
    assert 0.5 < sharded()["bf16"][1] / sharded()["fp32"][1] < 0.55


def test_no_more_than_two_blocks_are_whole():
    assert 1 <= sharded()["bf16"][2] <= 2 < _step("bf16")[2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("gathers", [False, True])
def test_torchaos_float8_layers_give_one_ranks_gradients(gathers):
    float8 = pytest.importorskip("torchao.float8")

    def step(run):
        model = nn.Sequential(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)))
        config = float8.Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=gathers)
        run.model(float8.convert_to_float8_training(model, config=config), shard=True)
        model(run.split(torch.randn(32, 32))).square().mean().backward()
        return [whole(p.grad) for p in model.parameters()]

    assert distance(on_ranks(4, step, mesh="tensor=2")[0], on_ranks(1, step)[0]) < 1e-5
