"""Steps as they are written for one device, with `loss.backward()`, give plain PyTorch's gradients."""

import pytest
import torch
import torch.nn.functional as F
from ranks import Cases, distance, error_of, on_ranks, plain, weights
from torch import nn
from torch.utils.data import TensorDataset

import onemesh as om

cases, checks = Cases(), Cases()


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))


def sentences():
    """The last batch of 8 has one row, and the first has four with no label."""
    labels = torch.randint(3, (17, 5)).masked_fill(torch.rand(17, 5) < 0.4, -100)
    labels[:, 0], labels[:4] = 1, -100
    return TensorDataset(torch.randn(17, 5, 4), labels)


def entropy(out, y):
    return F.cross_entropy(out.flatten(0, 1), y.flatten())


def train(run, model, step, others=(), optimizer=torch.optim.SGD, **options):
    opt, seen = optimizer([*run.model(model).parameters(), *others], lr=0.1, **options), []
    for _, (x, y) in run.loader(sentences(), 8).steps(6):
        opt.zero_grad()
        seen.append(run.gather(step(x, y)))
        opt.step()
    return weights(model), [x.detach() for x in others], seen


@cases
def a_token_mean_and_a_row_mean(run):
    model = mlp()
    return train(run, model, lambda x, y: (entropy(model(x), y) + model(x).square().mean()).backward())


@cases
def several_backwards_through_one_graph_and_a_penalty_by_itself(run):
    model = mlp()

    def step(x, y):
        out = model(x)
        entropy(out, y).backward(retain_graph=True)
        out.square().sum().div(100).backward()
        model[0].weight.square().sum().mul(0.1).backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    return train(run, model, step)


@cases
def roots_with_rows_and_several_roots(run):
    model = mlp()

    def step(x, y):
        model(x).backward(x[..., :3] / 10)
        torch.autograd.backward([model(x).mean(), model(x)[:, 0]], [None, torch.ones(len(x), 3) / 10])
        model(x).sin().mean().backward(torch.tensor(0.5), inputs=[model[0].bias])

    return train(run, model, step)


@cases
def a_backward_in_two_stages(run):
    model = mlp()

    def step(x, y):
        hidden = model[:2](x)
        middle = hidden.mean(0)
        rows, whole = hidden.detach().requires_grad_(), middle.detach().requires_grad_()
        entropy(model[2](rows - whole), y).backward()
        torch.autograd.backward([hidden, middle], [rows.grad, whole.grad])
        return rows.grad, whole.grad

    return train(run, model, step)


@cases
def a_gan_with_a_gradient_penalty(run):
    generator, critic = run.model(mlp(4)), run.model(nn.Sequential(nn.BatchNorm1d(5), mlp(1)))
    generator_opt, critic_opt = (torch.optim.Adam(one.parameters(), 0.01) for one in (generator, critic))
    for _, (real, _) in run.loader(sentences(), 8).steps(6):
        fake = generator(real.flip(1))
        critic_opt.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(fake.detach())).mean().backward()
        mixed = (real + fake.detach()).div(2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).mean(), mixed, create_graph=True)
        (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()
        critic_opt.step()
        generator_opt.zero_grad()
        critic.requires_grad_(False)
        F.softplus(-critic(fake)).mean().backward()
        critic.requires_grad_(True)
        generator_opt.step()
    return weights(generator, critic)


@cases
def unused_parameters_get_none_and_no_decay(run):
    model = nn.ModuleDict({"common": mlp(), "rare": mlp(), "never": mlp()})

    def step(x, y):
        loss, rare = entropy(model.common(x), y), x[:, 0, 0] > 1
        (loss + model.rare(x[rare]).square().mean() if rare.any() else loss).backward()
        return torch.tensor([p.grad is None for p in model.parameters()])

    return train(run, model, step, weight_decay=0.1)


@cases
def a_sparse_embedding(run):
    model = nn.Embedding(30, 3, sparse=True)

    def step(x, y):
        entropy(model((x[..., 0].abs() * 9).long().clamp(max=29)), y).backward()
        assert model.weight.grad.is_sparse

    return train(run, model, step, optimizer=torch.optim.SparseAdam)


@cases
def leaves_that_are_no_parameters(run):
    model = mlp()
    prompt, scale, table = (torch.randn(shape).requires_grad_() for shape in [(5, 4), (), (3, 3)])

    def step(x, y):
        x = x.clone().requires_grad_()
        (entropy(model(x + prompt) + table[y.clamp(min=0)], y) * scale.exp() - scale).backward()
        model(prompt).square().mean().backward()
        return x.grad

    return train(run, model, step, [prompt, scale, table])


@cases
def a_leaf_is_optimized_before_any_batch(run):
    model, image = run.model(mlp()), torch.randn(2, 4, requires_grad=True)
    model(image).square().mean().backward()
    return image.grad, [p.grad for p in model.parameters()]


@cases
def a_closure_of_lbfgs(run):
    model = run.model(mlp())
    opt = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    x, y = run.split(sentences().tensors)

    def closure():
        opt.zero_grad()
        (loss := entropy(model(x), y)).backward()
        return loss

    return opt.step(closure).detach(), weights(model)


@cases
def a_loss_of_one_row(run):
    model, x = run.model(nn.Linear(4, 1)), run.split(torch.randn(1, 4))
    loss = run.backward(model(x))
    model(x).square().backward()
    return loss, model.weight.grad


@pytest.mark.parametrize("n", [1, 2, 3])
@cases.each()
def test_ranks_match_plain_pytorch(case, n):
    results = cases.results(case, n)
    assert distance(results[0], plain(case)) < 1e-9
    assert all(distance(result, results[0]) == 0 for result in results)


@checks
def a_backward_that_reaches_no_model_is_one_ranks_own(run):
    run.model(mlp())
    run.split(torch.ones(4))
    if run.is_main:
        helper = nn.Linear(2, 1)
        helper(torch.ones(2)).square().backward(create_graph=True)
        assert helper.bias.grad.requires_grad


@checks
def mistakes_name_cures_that_work(run):
    model, head, x = run.model(mlp()), nn.Linear(3, 1), run.split(torch.randn(6, 4))
    assert "pass its module to `run.model`" in error_of(head(model(x)).mean().backward)
    assert model[0].bias.grad is None
    run.model(head)(model(x)).mean().backward()
    assert head.bias.grad.item() == pytest.approx(1)
    if run.world_size > 1:
        assert "`om.Run(exact=False)`" in error_of((model(x).mean() + run.is_main).backward)
        assert "autograd.grad" in error_of(lambda: model(x).mean().backward(create_graph=True))
    (slope,) = torch.autograd.grad(model(x).square().mean(), model[2].bias, create_graph=True)
    assert torch.autograd.grad(slope.sum(), model[2].bias)[0].tolist() == pytest.approx([2 / 3] * 3)


@checks
def a_lone_draw_is_named_and_alone_cures_it(run):
    model = run.model(mlp())
    for x in run.loader(torch.randn(6, 4), 6):
        if run.is_main:
            with run.alone():
                torch.rand(3)
        model(x).mean().backward()
        if run.world_size > 1:
            _ = run.is_main and torch.rand(3).tolist()
            assert "run.alone()" in error_of(model(x).mean().backward)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("n", [1, 3])
@checks.each()
def test_on_ranks(case, n):
    assert checks.results(case, n) == [None] * n


def in_half_precision(run, size):
    """The gradients of a token mean, and under fp16 those of a step that overflows."""
    model, batch = run.model(mlp()), run.split(sentences().tensors)
    opt, fp16 = torch.optim.SGD(model.parameters(), 0.1), run.precision is om.Precision.FP16
    if fp16:
        assert "`run.backward(loss)`" in error_of(model(batch[0]).mean().backward)
        before = weights(model)
        run.backward(model(batch[0])[-1].mean() * 1e4)  # on the last rank alone
        opt.step()
        assert (distance(weights(model), before), run.state_dict()["scaler"]["scale"]) == (0, 2**15)
    for x, y in run.microbatches(batch, size) if size else [batch]:
        loss = entropy(model(x), y)
        run.backward(loss) if fp16 or size else loss.backward()
    gradients = [p.grad for p in model.parameters()]
    model.zero_grad()
    return gradients


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 3e-3), ("bf16", 2e-2)])
def test_half_precision_gives_unscaled_gradients(precision, tolerance):
    (expected,) = on_ranks(1, lambda run: in_half_precision(run, None))

    def case(_):
        found = []
        for size in None, 2:
            with om.Run(device="cpu", precision=precision) as run:
                found.append(in_half_precision(run, size))
        return found

    for n in 1, 3:
        assert all(0 < distance(one, expected) < tolerance for found in on_ranks(n, case) for one in found)
