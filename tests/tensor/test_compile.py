"""`torch.compile`, before or after `run.model`, gives one graph on the shards, and is exact."""

import sys

import jobs
import pytest
import shards
import torch
import torch.nn.functional as F
from ranks import Cases, distance, error_of, on_ranks, thorough, warnings_of, weights
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import onemesh as om
from onemesh._torch.patches import Patches
from onemesh.tensor.random import attention

cases = Cases()


def train(run, layers, place, rows=15, loss=lambda y: y.square().mean()):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(3, 5), *layers, nn.Tanh(), nn.Linear(5, 1))
    compiled, opt = place(model), torch.optim.SGD(model.parameters(), 0.1)
    for x in run.loader(torch.randn(rows, 3), 5):
        opt.zero_grad()
        loss(compiled(x)).backward()
        opt.step()
    return weights(model)


def compiled(run, function, backend="aot_eager_decomp_partition", fullgraph=True):
    """One rank runs uncompiled, and is the reference."""
    return torch.compile(function, backend=backend, fullgraph=fullgraph) if run.world_size > 1 else function


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@cases
def batch_norm_and_dropout_before_placing(run):
    return train(run, [nn.BatchNorm1d(5), nn.Dropout()], lambda model: run.model(compiled(run, model)))


@cases
def a_loss_over_all_rows_in_the_graph(run):
    def place(model):
        def step(x):
            y = model(x) - x.mean(0)
            return F.cross_entropy(y @ y.T, torch.arange(len(x))) + y.sum() / len(x) + model[0].bias.norm()

        run.model(model)
        return compiled(run, step)

    return train(run, [], place, loss=lambda loss: loss)


def noisy(x):
    x = F.dropout(x.T, 0.2).T + torch.randn(len(x), 5) * torch.rand([]) + torch.bernoulli(x.sigmoid())
    return F.rrelu(x, training=True) + torch.multinomial(x.softmax(1), 1) + x[:, torch.randperm(5)]


def recomputed(x):
    return checkpoint(lambda x: F.dropout(x - x.mean(0)).sin(), noisy(x), use_reentrant=False)


@cases
def draws_of_all_kinds_and_recomputation(run):
    return train(run, [Function(recomputed)], lambda model: run.model(compiled(run, model)))


@cases
def the_eager_back_end(run):
    layers = nn.BatchNorm1d(5), Function(noisy)
    return train(run, layers, lambda model: compiled(run, run.model(model), "eager"))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


@cases
def a_backward_that_is_not_linear(run):
    layer = Function(lambda x: Clipped.apply(x) + Clipped.apply(x.sum(0)))
    return train(run, [layer], lambda model: compiled(run, run.model(model)))


@cases
def graph_breaks_and_a_last_batch_that_leaves_a_rank_empty(run):
    layer = Function(lambda x: x.sin() / x.abs().max().item())
    return train(run, [layer], lambda model: compiled(run, run.model(model), fullgraph=False), rows=11)


@cases
def local_map_around_a_compiled_function(run):
    layer = Function(om.local_map(compiled(run, lambda x: F.dropout(x).cumsum(1))))
    return train(run, [layer], lambda model: compiled(run, run.model(model), fullgraph=False))


@cases
def a_token_mean_in_microbatches(run):
    model = run.model(nn.Linear(3, 4))
    loss = compiled(run, lambda x, y: F.cross_entropy(F.dropout(model(x)), y))
    batch = run.split((torch.randn(12, 3), torch.tensor([0, -100, -100, 1, 2, 3, 1, -100, 0, 1, 2, 3])))
    for x, y in run.microbatches(batch, 2 if run.world_size > 1 else 12):
        run.backward(loss(x, y))
    return [p.grad for p in model.parameters()]


@cases
def a_division_by_the_rows_in_microbatches(run):
    model = run.model(nn.Linear(3, 4))
    loss = compiled(run, lambda x: model(x).square().sum() / len(x))
    for x in run.microbatches(run.split(torch.randn(11, 3)), 2 if run.world_size > 1 else 11):
        run.backward(loss(x), weight=len(x))  # a graph has its sizes as literals
    return [p.grad for p in model.parameters()]


@cases.each()
def test_two_ranks_match_one_that_is_not_compiled(case):
    assert all(distance(found, cases.results(case, 1)) < 1e-9 for found in cases.results(case, 2))


@pytest.mark.quick
def test_one_rank_draws_compiled_what_it_would_draw_uncompiled():
    def case(run, place):
        return train(run, [nn.Dropout(), Function(recomputed)], lambda model: place(run.model(model)))

    (plain,) = on_ranks(1, lambda run: case(run, lambda model: model))
    (found,) = on_ranks(1, lambda run: case(run, lambda model: torch.compile(model, backend="aot_eager")))
    assert distance(found, plain) < 1e-6


@pytest.mark.quick
def test_the_graph_works_on_shards_and_a_token_mean_is_one_collective():
    def case(run):
        rows, model = [], run.model(nn.Linear(3, 4))

        def look(graph, inputs):
            products = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default)
            rows.extend(len(node.meta["val"]) for node in products)
            return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

        backend = aot_autograd(fw_compiler=look, partition_fn=min_cut_rematerialization_partition)
        loss = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend=backend, fullgraph=True)
        for x, y in run.loader([(torch.randn(3), 1)] * 10, 5):
            with shards.calls() as calls:
                loss(x, y).backward()
        return rows, calls

    assert on_ranks(2, case) == [([3], [("AllReduce", 2)]), ([2], [("AllReduce", 2)])]


def test_what_cannot_be_compiled_on_shards_runs_as_it_is_and_says_so():
    def case(run):
        x, found = run.split(torch.arange(8.0).view(4, 2)), []
        picked = torch.compile(lambda x: x[x[:, 0].long() // 2].flip(0) * 2, backend="aot_eager")
        said = warnings_of(lambda: found.extend([picked(x), picked(x)]), om.SpeedWarning)
        return found[1].tolist(), said

    (values, said), (others, also_said) = on_ranks(2, case)
    assert values == others == [[12, 14], [8, 10], [4, 6], [0, 2]]
    assert ["runs uncompiled" in text and "om.local_map" in text for text in said + also_said] == [True]


def test_batch_norm_in_compiled_microbatches_is_refused():
    def case(run):
        model = torch.compile(run.model(nn.BatchNorm1d(3)), backend="aot_eager")
        return error_of(lambda: [model(x) for x in run.microbatches(run.split(torch.randn(4, 3)), 2)])

    assert "parts=" in on_ranks(1, case)[0]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_function_is_one_graph_under_autocast_and_sees_new_weights(backend):
    def case(run):
        model, x = run.model(nn.Linear(2, 2)), torch.full((1, 2), 1 / 3)
        compiled = torch.compile(lambda x: model(x) * 1, backend=backend, fullgraph=True)
        for _ in range(2):
            out = compiled(x)
            assert out.dtype == torch.float32
            assert torch.equal(out, model(x))
            assert torch.equal(out, out.half().float())
            model.weight.data.add_(1)
        return torch.is_autocast_enabled("cpu")

    assert on_ranks(1, case, precision="fp16") == [False]


def test_functions_that_a_run_replaces_leave_a_graph_whole():
    def case(run):
        def forward(x):
            x = torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False)
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

        with Patches() as patches:
            attention.install(patches)
            x = run.split(torch.randn(4, 2, 3, 2))
            return torch.compile(forward, backend="aot_eager", fullgraph=True)(x).tolist()

    assert distance(*(torch.tensor(on_ranks(n, case)[-1]) for n in (2, 1))) < 1e-5


def test_a_second_run_compiles_what_dynamo_first_saw_replaced():
    def graph_is_whole():
        from torch._dynamo import trace_rules

        with om.Run(device="cpu"):
            trace_rules.clear_lru_cache()
            trace_rules.get_torch_obj_rule_map()
        with om.Run(device="cpu"):
            shifted = torch.compile(
                lambda x: x + torch.arange(2) * torch.ones(2),
                backend="eager",
                fullgraph=True,
            )
            return shifted(torch.tensor([-1.0, 0])).tolist()

    assert om.launch(graph_is_whole, 2) == [[-1, 1]] * 2


TRANSFORMER = """
import sys, torch, onemesh as om
from torch import nn
from torch._dynamo.utils import counters

torch.set_default_dtype(torch.float64)
run = om.Run(device="cpu")
layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.1, batch_first=True)
encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
model = run.model(nn.Sequential(nn.BatchNorm1d(4), encoder))
forward = torch.compile(model, fullgraph=True) if run.world_size > 1 else model
opt = torch.optim.SGD(model.parameters(), 0.1)
for x in run.loader(torch.randn(36, 4, 4), 12):
    opt.zero_grad()
    (forward(x) - x).square().mean().backward()
    opt.step()
assert counters["stats"]["unique_graphs"] == (run.world_size > 1)
if run.is_main:
    torch.save(model.state_dict(), f"{run.world_size}.pt")
"""


@thorough
@pytest.mark.timeout(900)
def test_a_transformer_is_one_graph_and_exact_under_inductor(tmp_path):
    jobs.write(tmp_path, TRANSFORMER)
    for n in "1", "2":
        with jobs.Job(tmp_path, command=[sys.executable, "-m", "onemesh", "run", "-n", n, "train.py"]) as job:
            job.wait(800)
            assert job.code == 0, job.err
            assert "Warning" not in job.err
    assert distance(torch.load(tmp_path / "2.pt"), torch.load(tmp_path / "1.pt")) < 1e-9
