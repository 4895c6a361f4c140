"""`torch.compile`, before or after `run.model`, gives one graph, and is exact."""

import sys

import jobs
import pytest
import torch
import torch.nn.functional as F
from onemesh.step.rows.attention import Attention
from ranks import Cases, distance, on_ranks, warnings_of, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import onemesh as om
from onemesh._torch.patches import Patches

cases = Cases()


def train(run, layers, place):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(3, 5), *layers, nn.Tanh(), nn.Linear(5, 1))
    compiled, opt = place(model), torch.optim.SGD(model.parameters(), 0.1)
    for x in run.loader(torch.randn(15, 3), 5):
        opt.zero_grad()
        run.backward(compiled(x).square().mean())
        opt.step()
    return weights(model)


@cases
def one_graph_after_placing(run):
    return train(run, [], lambda model: torch.compile(run.model(model), backend="aot_eager", fullgraph=True))


@cases
def batch_norm_and_dropout_before_placing(run):
    layers = nn.BatchNorm1d(5), nn.Dropout()
    return train(
        run, layers, lambda model: run.model(torch.compile(model, backend="aot_eager", fullgraph=True))
    )


@cases
def batch_norm_in_a_compiled_function(run):
    def place(model):
        run.model(model)
        return torch.compile(lambda x: model(x) * 2, backend="aot_eager")

    return train(run, [nn.BatchNorm1d(5)], place)


class Noisy(nn.Module):
    def forward(self, x):
        x = F.dropout(x.T, 0.2).T + torch.randn(len(x), 5) * torch.rand([]) + torch.bernoulli(x.sigmoid())
        return checkpoint(F.dropout, x, use_reentrant=False)


@cases
def draws_of_all_kinds(run):
    return train(
        run, [Noisy()], lambda model: run.model(torch.compile(model, backend="aot_eager", fullgraph=True))
    )


@cases
def the_eager_back_end(run):
    layers = nn.BatchNorm1d(5), Noisy()
    return train(run, layers, lambda model: torch.compile(run.model(model), backend="eager", fullgraph=True))


@cases.each()
def test_two_ranks_match_one(case):
    assert all(distance(found, cases.results(case, 1)) < 1e-9 for found in cases.results(case, 2))


def test_a_compiled_model_draws_what_it_would_draw_uncompiled():
    def case(run, place):
        return train(run, [nn.Dropout(), Noisy()], lambda model: place(run.model(model)))

    (plain,) = on_ranks(1, lambda run: case(run, lambda model: model))
    (compiled,) = on_ranks(1, lambda run: case(run, lambda model: torch.compile(model, backend="aot_eager")))
    assert distance(compiled, plain) < 1e-6


def test_rows_are_followed_through_a_compiled_graph():
    def case(run):
        model = torch.compile(run.model(nn.Linear(3, 3)), backend="aot_eager")
        for x in run.microbatches(run.split(torch.randn(4, 3)), 2):
            run.backward(model(x).sum())

    assert ["run.sum(loss)" in text for text in warnings_of(lambda: on_ranks(1, case))] == [True]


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
            Attention(run._state, run._following, None).install(patches)
            return torch.compile(forward, backend="aot_eager", fullgraph=True)(
                run.split(torch.randn(4, 2, 3, 2))
            )

    assert distance(torch.cat(on_ranks(2, case)), on_ranks(1, case)[0]) < 1e-5


def test_a_second_run_compiles_what_dynamo_first_saw_replaced():
    def graph_is_whole():
        from torch._dynamo import trace_rules

        with om.Run(device="cpu"):
            trace_rules.clear_lru_cache()
            trace_rules.get_torch_obj_rule_map()
        with om.Run(device="cpu"):
            normalize = torch.compile(
                lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-12, False),
                backend="eager",
                fullgraph=True,
            )
            return normalize(torch.tensor([[1.0], [3.0]])).flatten().tolist()

    assert om.launch(graph_is_whole, 1) == [pytest.approx([-1, 1])]


TRANSFORMER = """
import sys, torch, onemesh as om
from torch import nn
from torch._dynamo.utils import counters

torch.set_default_dtype(torch.float64)
run = om.Run(device="cpu")
layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.1, batch_first=True)
encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
model = run.model(nn.Sequential(nn.BatchNorm1d(4), encoder))
forward = torch.compile(model, fullgraph=True) if run.world_size > 1 else model
opt = torch.optim.SGD(model.parameters(), 0.1)
for x in run.loader(torch.randn(36, 4, 4), 12):
    opt.zero_grad()
    run.backward((forward(x) - x).square().mean())
    opt.step()
assert counters["stats"]["unique_graphs"] == (run.world_size > 1)
if run.is_main:
    torch.save(model.state_dict(), f"{run.world_size}.pt")
"""


@pytest.mark.timeout(900)
def test_twelve_layers_are_one_graph_and_exact_under_inductor(tmp_path):
    jobs.write(tmp_path, TRANSFORMER)
    for n in "1", "3":
        with jobs.Job(tmp_path, command=[sys.executable, "-m", "onemesh", "run", "-n", n, "train.py"]) as job:
            job.wait(800)
            assert job.code == 0, job.err
            assert "ExactnessWarning" not in job.err
    assert distance(torch.load(tmp_path / "3.pt"), torch.load(tmp_path / "1.pt")) < 1e-9
