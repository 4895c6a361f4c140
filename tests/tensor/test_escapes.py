"""The ways past `__torch_function__`, and the places where a gradient shows, give one device's result."""

import copy
import ctypes
import functools
import io
import pickle

import numpy as np
import pytest
import shards
import torch
import torch.nn.functional as F
from ranks import Cases, error_of, on_ranks, plain, warnings_of
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import onemesh as om

cases = Cases()


def for_rows(program):
    """A case that runs `program(model, x)` on 5 rows and on 2, and gives its results and the gradients."""

    @functools.wraps(program)
    def case(run):
        model, found = run.model(nn.Linear(3, 3)), []
        for rows in 5, 2:
            model.zero_grad()
            x = run.split(torch.arange(rows * 3.0).view(rows, 3).sin())
            found.append((shards.whole(program(model, x)), [p.grad for p in model.parameters()]))
        return found

    return cases(case)


def train(y):
    (y - y.mean(0) + 1).square().mean().backward()
    return y.detach()


@for_rows
def operators_of_which_only_some_overloads_are_elementwise(m, x):
    aten, y = torch.ops.aten, m(x)
    train(aten.max.other(y, x) + aten.max.dim(y, 0)[0] + aten.min(y))
    return aten.max.default(x), aten.where.default(x > 0)


@for_rows
def constructors(m, x):
    with pytest.warns(UserWarning, match="copy construct"):
        copies = torch.tensor(x), torch.ones(1).new_tensor(x)
    train(torch.as_tensor(m(x), dtype=torch.float32).double() + torch.asarray(x) + torch.Tensor(x))
    return copies, torch.autograd.Variable(x), torch.tensor([x[0, 0], x[1, 1]]), torch.from_dlpack(x)


@for_rows
def a_variable_or_a_parameter_of_rows(m, x):
    a, b = torch.autograd.Variable(x.clone(), requires_grad=True), nn.Parameter(x.clone())
    slopes = torch.autograd.grad((m(a) * b).sum(0).square().sum(), [a, b])
    return slopes, isinstance(b, nn.Parameter)


@for_rows
def the_data_of_another_tensor(m, x):
    first, second, third = torch.zeros(1), torch.zeros(1), x.clone()
    first.data = x * 2
    second.set_(x * 3)
    third.data = x[:, :2] * 4
    return first, second, third


@for_rows
def torchscript_and_transforms(m, x):
    def centred(x):
        return x - x.mean(0)

    scripted = centred
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        with pytest.warns(DeprecationWarning):
            scripted = torch.jit.trace(centred, torch.ones(7, 3))
    train(scripted(m(x)))
    each = torch.func.vmap(torch.func.grad(lambda row: row.sin().prod()))(x)
    return each, torch.func.grad(lambda x: centred(x).exp().sum())(x), torch.vmap(centred, 1, 1)(x)


@for_rows
def gradients_of_each_row_for_the_weights(m, x):
    def loss(weights, row):
        return torch.func.functional_call(m, weights, row).square().sum()

    weights = {name: p.detach() for name, p in m.named_parameters()}
    found = torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    return list(found.values()), torch.autograd.functional.jacobian(lambda x: m(x).sum(0), x)


@for_rows
def python_and_numpy(m, x):
    total = sum(float(row.sum()) for row in x)
    figures = [len(x), x.numel(), torch.numel(x), *x.stride(), total, *np.asarray(x).ravel(), x[1, 2] in x]
    return torch.tensor(figures), torch.tensor(np.exp(x).tolist()), torch.tensor(x.tolist())


@for_rows
def writes_through_numpy(m, x):
    x = x.detach().clone()
    x.numpy()[:, 0] = 0
    np.asarray(x)[::-1].sort(0)
    return m(x)


@for_rows
def saved_and_copied(m, x):
    torch.save({"x": x}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))["x"], pickle.loads(pickle.dumps(x))
    assert {type(each) for each in loaded} == {torch.Tensor}
    return loaded, copy.deepcopy(x).add_(1), copy.copy(x), x


@for_rows
def writes_through_views_that_were_gathered(m, x):
    y = m(x)
    view = y.unfold(0, 2, 2)
    view[0] *= 2
    y[1] += 1
    z = x.clone()
    z.view(-1)[::4].zero_()
    z.T.diagonal(1).fill_(7)
    return train(y + view.sum()), z


@for_rows
def writes_to_copies_that_one_row_would_not_need(m, x):
    y = x.clone()
    y[:, 1:].reshape(-1).zero_()
    y[:, 1:].contiguous().zero_()
    y.T.contiguous().zero_()
    y.T.flatten().zero_()
    y.contiguous().reshape(-1).add_(1)
    y[:, None].expand(-1, 1, 3)[..., :2].flatten(0, 1).add_(1)
    return y, [each.is_contiguous() for each in (y, y.T, y[:, 1:], y[:, None])]


@for_rows
def a_kernel_writes_through_a_pointer_into_a_view(m, x):
    y = x.clone()
    column = y[:, 1:]
    for row in range(len(column)):
        ctypes.c_double.from_address(column.data_ptr() + 8 * row * column.stride(0)).value += row + 1
    return y + 0


class Normalized(torch.autograd.Function):
    """Its backward is not linear, and reads a saved tensor and the whole shape."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x / len(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return (gradient * x.cos()).clamp(-0.1, 0.1) / gradient.norm() / len(x)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.from_numpy(np.cumsum(x.detach().numpy(), 0))

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(0).cumsum(0).flip(0)


@for_rows
def custom_functions_on_rows_and_on_whole_tensors(m, x):
    y = Normalized.apply(m(x)) + Normalized.apply(m(x).sum(0)) + x @ Normalized.apply(m.weight)
    return train(InNumpy.apply(y))


def block(m, x):
    y = Normalized.apply(m(x)) * len(x)
    return y[y[:, 0].argsort()] - y[0] + y[x > 0].sum()


@for_rows
def recomputation(m, x):
    y = checkpoint(block, m, m(x), use_reentrant=False)
    return train(checkpoint(block, m, y, use_reentrant=True))


@for_rows
def selective_recomputation(m, x):
    def policy(ctx, op, *args, **kwargs):
        kept = op in (torch.ops.aten.addmm.default, torch.ops.aten.zeros.default, torch.ops.aten.where.self)
        return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

    fresh, order = torch.zeros(len(x), 3), (x[:, 0] > -9).nonzero()[:, 0] + 0
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def step(x):
        return m((x + fresh)[order] - x.mean(0)).where(x > 0, torch.zeros(3)).sin()

    return train(checkpoint(step, m(x), use_reentrant=False, context_fn=contexts))


@for_rows
def hooks_of_tensors(m, x):
    seen, rows = [], m(x)
    total, weight = rows.sum(0), m.weight * 2
    for each in rows, total, weight:
        each.register_hook(lambda gradient: seen.append(gradient) or gradient / gradient.abs().max())
        each.retain_grad()
    handle = m.bias.register_hook(lambda gradient: gradient.sign())
    train((rows @ weight * total).tanh())
    handle.remove()
    return seen, rows.grad, total.grad, weight.grad


@for_rows
def hooks_of_modules(m, x):
    seen = []

    def hook(module, inputs, outputs):
        seen.extend([*inputs, *outputs])
        return (inputs[0].clamp(-0.01, 0.01),)

    layer = nn.Tanh()
    layer.register_full_backward_hook(hook)
    layer.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] / outputs[0].norm(),))
    train(layer(m(x)) * layer(m(x).mean(0)))
    return seen


@for_rows
def leaves_that_are_no_parameters(m, x):
    shift, rows = torch.ones(3, requires_grad=True), x.clone().requires_grad_()
    fresh = torch.zeros(len(x), 3, requires_grad=True)
    train((m(rows + fresh) * shift).tanh())
    return shift.grad, rows.grad, fresh.grad


@for_rows
def second_derivatives(m, x):
    loss = (m(x) - m(x).mean(0)).tanh().square().mean()
    slopes = torch.autograd.grad(loss, m.weight, create_graph=True)
    (slopes[0].norm() + loss).backward()
    return slopes[0].detach()


@for_rows
def backward_from_rows(m, x):
    m(x).sin().backward(x)
    torch.autograd.backward([m(x), m(x).sum(0)], [torch.ones(len(x), 3), torch.arange(3.0)])
    return x


@for_rows
def branches_inside_local_map(m, x):
    def by_row(x):
        rows = [m(row) if row[0] > 0.2 else row * 2 for row in x]
        return torch.stack(rows) if rows else x

    return train(om.local_map(by_row)(x) + om.local_map(by_row)(m(x) - m(x).mean(0)))


@for_rows
def sparse_and_nested_results(m, x):
    nested = torch.nested.as_nested_tensor(list(x), layout=torch.jagged)
    return train(torch.sparse.mm(x.to_sparse(), m.weight)), nested.values(), x.to_sparse().to_dense()


@pytest.mark.quick
@pytest.mark.parametrize("n", [1, 3])
@cases.each()
def test_ranks_match_plain_pytorch(case, n):
    for found in cases.results(case, n):
        shards.assert_same(found, plain(case), 1e-7 if case is constructors else 1e-9)


def test_the_old_hook_of_modules_is_refused():
    def case(run):
        (model := run.model(nn.Linear(1, 1))).register_backward_hook(lambda *_: None)
        return error_of(lambda: model(run.split(torch.ones(3, 1))))

    assert all("register_full_backward_hook" in error for error in on_ranks(2, case))


def test_a_third_of_a_gradient_is_not_rounded_in_bf16():
    def case(run):
        model = run.model(nn.Linear(1, 1, bias=False).bfloat16())
        model(run.split(torch.ones(3, 1).bfloat16())).sum().backward()
        return model.weight.grad.item()

    assert on_ranks(3, case) == [3.0] * 3


def test_a_lone_read_does_not_pair_with_the_others_next_one_of_that_size():
    def case(run):
        x = run.split(torch.arange(4.0))
        if run.is_main:
            print(x.sum().item())
        return (x * 2).sum().item()

    with pytest.raises(om.RankError, match=r"test_escapes.py:\d+ on rank 0; .*test_escapes.py:\d+ on rank 1"):
        on_ranks(2, case)


def test_rows_and_random_numbers_outlive_their_run():
    def case(run):
        x = run.split(torch.arange(4.0))
        return x * 2, torch.rand(len(x))

    shards.assert_same(on_ranks(2, case)[1], on_ranks(1, case)[0])


def test_a_large_gather_says_so_once_and_local_map_cures_it():
    def case(run):
        x, function = run.split(torch.ones(4, 256, 256)), torch.linalg.matrix_power
        slow = warnings_of(lambda: [function(x, 1) for _ in range(2)], om.SpeedWarning)
        with shards.calls() as calls:
            cured = warnings_of(lambda: om.local_map(function)(x, 1), om.SpeedWarning)
        return slow, cured + calls

    (slow, cured), (also_slow, also_cured) = on_ranks(2, case)
    assert ["matrix_power" in text and "om.local_map" in text for text in slow + also_slow] == [True]
    assert cured == also_cured == []


def test_local_map_refuses_results_that_are_no_rows():
    def case(run):
        x = run.split(torch.arange(6.0).view(3, 2))
        return [
            error_of(lambda f=f: om.local_map(f)(x)) for f in (torch.sum, lambda x: F.pad(x, (0, len(x))))
        ]

    for summed, ragged in on_ranks(2, case):
        assert "with the rows on dim 0" in summed
        assert "must agree in all dims but 0" in ragged
