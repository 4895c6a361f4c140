"""Modules, optimizers and random numbers on global tensors, against one device."""

import copy
import io
import warnings

import networkx  # noqa: F401  # `torch.compile` imports it; forked ranks inherit it for free
import pytest
import torch
import torch.nn.functional as F
from global_helpers import B, P, S, all_sbps, assert_value, collect, grids, lay_out, me, one_world
from ranks import thorough
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.checkpoint import checkpoint

import onemesh as om

CASES, case = collect()


def mlp():
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def rows(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same_model(model, reference, gradients=False):
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_value(found, expected, 1e-9)
        if gradients:
            assert_value(found.grad, expected.grad, 1e-9)
            assert found.grad.sbp == found.sbp


@case
def a_part_changes_layout_in_mid_training_and_stays_tied():
    everyone, tokens = om.placement("cpu"), torch.tensor([0, 1, 4, 2])
    for options in ({}, {"foreach": True}, {"fused": True}):
        reference = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5)).double()
        reference[1].weight = reference[0].weight
        model = om.to_global(copy.deepcopy(reference), everyone, B)
        for each, x in ((reference, tokens), (model, lay_out(tokens, everyone, B))):
            optimizer = torch.optim.Adam(each.parameters(), 0.1, **options)
            for sbp in (S(0), B, P, S(0)):
                optimizer.zero_grad()
                each(x).square().sum().backward()
                if each is model:
                    om.to_global(model[1], sbp=sbp)
                optimizer.step()
        assert model[1].weight is model[0].weight and model[0].weight.sbp == (S(0),)
        assert_same_model(model, reference, gradients=True)
    om.to_global(model[1], om.placement("cpu", [1]))
    assert model[0].weight.placement == model[0].weight.grad.placement == om.placement("cpu", [1])
    assert_same_model(model, reference)


@case
def a_local_module_is_the_whole_model_under_any_sbp():
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).double()

    for placement in (om.placement("cpu", ranks) for ranks in ([0, 1, 2], [2, 1], [[0, 1, 2]])):
        for sbp in all_sbps(placement, 1):
            model, reference = om.to_global(build(me()), placement, sbp), build(placement.members[0])
            assert model[0].weight.sbp == tuple(sbp)
            for name, expected in reference.state_dict().items():
                assert_value(model.state_dict()[name], expected)


@case
def a_module_keeps_its_ties_and_takes_the_first_ranks_weights():
    torch.manual_seed(me())
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad = False
    keys = list(model.state_dict())
    assert om.to_global(model, om.placement("cpu"), B) is model
    assert model[2].weight is model[0].weight and not model[0].bias.requires_grad
    assert list(model.state_dict()) == keys and isinstance(model[0].weight, nn.Parameter)
    torch.manual_seed(0)
    assert_value(model[0].weight, nn.Linear(3, 3).weight)

    twin = om.to_global(copy.deepcopy(model), sbp=S(0)).double()
    assert twin[2].weight is twin[0].weight and twin[0].weight.sbp == (S(0),) and model[0].weight.sbp == (B,)
    assert twin[1].num_batches_tracked.sbp == (B,)
    nn.init.constant_(twin[0].weight, 2)
    model.load_state_dict(twin.state_dict())
    assert_value(model[0].weight, torch.full((3, 3), 2.0))

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert torch.equal(torch.load(file)["0.weight"], torch.full((3, 3), 2.0))


@case
def every_optimizer_path_and_clipping():
    placement = om.placement("cpu")
    for sbp in (B, S(0)):
        for kind, options in [
            (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
            (torch.optim.AdamW, {"foreach": False}),
            (torch.optim.AdamW, {"foreach": True}),
            (torch.optim.Adam, {"fused": True}),
            (torch.optim.Adafactor, {}),
        ]:
            reference = mlp()
            model = om.to_global(om.to_global(copy.deepcopy(reference), placement, B), sbp=sbp)
            optimizers = [kind(each.parameters(), lr=0.05, **options) for each in (reference, model)]
            for _ in range(3):
                x = rows(5, 4)
                batches = (x, lay_out(x, placement, S(0)))
                for each, optimizer, batch in zip((reference, model), optimizers, batches, strict=True):
                    optimizer.zero_grad()
                    each(batch).square().mean().backward()
                    nn.utils.clip_grad_norm_(each.parameters(), 0.1)
                    nn.utils.clip_grad_value_(each.parameters(), 0.02)
                    optimizer.step()
            assert_same_model(model, reference)


@case
def gradients_are_summed_in_one_exchange_even_when_they_accumulate():
    placement, reference = om.placement("cpu"), mlp()
    model = om.to_global(copy.deepcopy(reference), placement, B)
    for _ in range(3):
        x = rows(5, 4)
        reference(x).square().sum().backward()
        loss = model(lay_out(x, placement, S(0))).square().sum()
        with om.global_tensor.traffic() as transfers:
            loss.backward()
        assert [transfer.kind for transfer in transfers] == ["gradients"]
        assert_same_model(model, reference, gradients=True)


@case
def a_gradient_penalty():
    placement = om.placement("cpu")
    reference = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Softplus()).double()
    model, whole = om.to_global(copy.deepcopy(reference), placement, B), rows(5, 2, 4).requires_grad_()
    for each, x in ((reference, whole), (model, lay_out(whole, placement, S(0)))):
        (slope,) = torch.autograd.grad(each(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_model(model, reference, gradients=True)


@case
def transformers_and_recurrent_layers():
    placement, said = om.placement("cpu"), []
    layers = [nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), nn.GRU(8, 4, batch_first=True)]
    for reference in [*layers, nn.LSTM(8, 4, batch_first=True)]:
        model, x = om.to_global(copy.deepcopy(reference.double()), placement, B), rows(5, 3, 8)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for each, batch in ((reference, x), (model, lay_out(x, placement, S(0)))):
                out = each(batch)
                (out[0] if isinstance(out, tuple) else out).sin().sum().backward()
        assert_same_model(model, reference, gradients=True)
        said += [str(warning.message) for warning in caught]
    assert not said, said


@case
def inference_mode_autocast_and_loss_scaling():
    placement = om.placement("cpu")
    reference = nn.Sequential(nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 3))
    model, x = om.to_global(copy.deepcopy(reference), placement, B), torch.randn(5, 2, 4)
    laid = lay_out(x, placement, S(0))
    with torch.inference_mode():
        assert_value(model(laid), reference(x), 1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = model(laid), reference(x)
    assert_value(out, expected, 0.05)
    out.float().sum().backward()
    assert model[1].weight.grad.dtype == torch.float32

    weight = nn.Parameter(om.ones(3, placement=placement, sbp=S(0)))
    optimizer, scaler = torch.optim.SGD([weight], lr=1.0), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale((weight * om.tensor([1, 1, torch.inf], placement=placement, sbp=S(0))).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([1, 1, 1], 4)


@case
def activation_checkpointing_replays_dropout():
    placement = om.placement("cpu")
    model = om.to_global(nn.Sequential(mlp(), nn.Dropout(0.5), nn.Tanh()), placement, B)
    x, gradients = lay_out(rows(5, 4).requires_grad_(), placement, S(0)), []
    for reentrant in (None, False, True):
        torch.manual_seed(1)
        model.zero_grad()
        (model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)).sum().backward()
        assert model[0][0].weight.grad.sbp == (B,)
        gradients.append(model[0][0].weight.grad.tolist())
    assert gradients[0] == gradients[1] == gradients[2]


@case
def a_compiled_model_gives_the_same_values():
    placement, reference, x = om.placement("cpu"), mlp(), rows(5, 4)
    model = om.to_global(copy.deepcopy(reference), placement, B)
    torch.compile(model, backend="aot_eager")(lay_out(x, placement, S(0))).square().sum().backward()
    reference(x).square().sum().backward()
    assert_same_model(model, reference, gradients=True)


@case
def cudnns_batch_norm_sees_the_whole_batch_too():
    placement = om.placement("cpu")
    wholes = [rows(5, 3, 2).requires_grad_(), rows(3).requires_grad_(), rows(3).requires_grad_()]
    laid = [lay_out(whole, placement, S(0) if whole.ndim > 1 else B) for whole in wholes]
    expected = F.batch_norm(wholes[0], None, None, *wholes[1:], training=True)
    found = torch.cudnn_batch_norm(*laid, None, None, True, 0.1, 1e-5)[0]
    for result in (expected, found):
        result.sin().sum().backward()
    for got, want in zip(
        (found, *(x.grad for x in laid)), (expected, *(x.grad for x in wholes)), strict=True
    ):
        assert_value(got, want)


@case
def a_model_that_makes_local_tensors():
    x = om.ones(5, 3, placement=om.placement("cpu"), sbp=S(0))
    with implicit_replication():
        assert_value(x * torch.arange(5.0).unsqueeze(1), torch.arange(5.0).unsqueeze(1).expand(5, 3))


@case
def the_factories():
    for sbp in (S(0), B, P):
        where = {"placement": om.placement("cpu", [2, 1]), "sbp": sbp}
        assert_value(om.zeros(5, 2, **where), torch.zeros(5, 2))
        assert_value(om.ones((5, 2), dtype=torch.int32, **where), torch.ones(5, 2, dtype=torch.int32))
        assert_value(om.arange(7, **where), torch.arange(7))
        assert_value(om.arange(2, -1, -0.7, **where), torch.arange(2, -1, -0.7), 1e-6)
        assert_value(om.tensor([[me()], [7], [8]], **where), torch.tensor([[2], [7], [8]]))
        made = om.rand(3, requires_grad=True, **where)
        assert made.is_leaf and made.requires_grad and made.sbp == (sbp,)
    assert type(om.ones(2)) is torch.Tensor and om.tensor([1, 2]).tolist() == om.arange(1, 3).tolist()


WORLD = one_world(3, CASES)


def test_modules_optimizers_and_factories_match_one_device():
    for name in CASES:
        WORLD(name)


def _draws(placement, sbp):
    where = {"placement": placement, "sbp": list(sbp), "dtype": torch.float64}
    torch.manual_seed(7 if me() == placement.members[0] else me())  # only the first member's seed counts
    x = om.randn(5, 3, **where)
    values = [
        x,
        om.rand(5, 3, generator=torch.Generator().manual_seed(1), **where),
        F.dropout(x, 0.5),
        torch.native_dropout(x, 0.5, True)[0],
        torch.randn_like(x),
        torch.bernoulli(x.sigmoid()),
        nn.init.kaiming_uniform_(x.clone()),
        x.clone().exponential_(2),
        x.clone().cauchy_(),
        x.clone().log_normal_(0, 0.1),
        x.clone().geometric_(0.3),
        x.clone().random_(-5, 5),
        torch.bernoulli(x, 0.4),
        x.t().clone().normal_(1, 2).t(),
        torch.multinomial(x.exp(), 3).double(),
    ]
    return om.to_global(torch.stack(values), om.placement("cpu"), B).to_local()


def _draws_on_every_layout(size):
    warnings.simplefilter("ignore", om.global_tensor.GatherWarning)
    placements = [om.placement("cpu", ranks) for ranks in grids(size)[:4]]
    return [
        _draws(each, sbp)
        for each in placements
        for sbp in all_sbps(each, 2)[:: len(each.shape) ** 2 - 1 or 1]
    ]


@thorough
def test_one_seed_gives_the_same_numbers_for_any_layout_and_number_of_ranks():
    expected = om.launch(_draws_on_every_layout, 1, 1)[0][0]
    assert len({tuple(values.flatten().tolist()) for values in expected}) == len(expected)
    for size in (3, 4):
        for of_rank in om.launch(_draws_on_every_layout, size, size):
            for found in of_rank:
                torch.testing.assert_close(found, expected, rtol=0, atol=1e-14)


def _moments():
    x = om.randn(300, 300, placement=om.placement("cpu"), sbp=S(0))
    made = [
        x,
        torch.rand_like(x),
        x.clone().normal_(3, 2),
        x.clone().uniform_(-1, 3),
        x.clone().exponential_(2),
    ]
    made.append(F.dropout(torch.ones_like(x), 0.2))
    return [figure.item() for each in made for figure in (each.mean(), each.std())]


def test_random_numbers_have_their_distributions():
    expected = [0, 1, 0.5, 12**-0.5, 3, 2, 1, 4 * 12**-0.5, 0.5, 0.5, 1, 0.5]
    assert om.launch(_moments, 2)[0] == pytest.approx(expected, abs=0.03)
