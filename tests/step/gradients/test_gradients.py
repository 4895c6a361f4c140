"""After 10 steps in float64, any number of ranks holds the weights of plain PyTorch on one device.

These steps say what each rank's loss weighs, and combine its values. So they hold under `exact=False` too.
"""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from ranks import Cases, distance, plain, weights
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from onemesh._torch.patches import Patches
from onemesh._util import bucket_plan

STEPS = 10
cases, own_rows = Cases(), Cases(exact=False)
own_rows.all = cases.all


def mlp(outputs=3, inputs=4):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


def points(rows=23):
    return TensorDataset(torch.randn(rows, 4), torch.randint(3, (rows,)))


def sentences(rows=23, ignored=()):
    labels = torch.randint(3, (rows, 5)).masked_fill(torch.rand(rows, 5) < 0.4, -100)
    labels[:, 0] = 1
    labels[list(ignored)] = -100
    return TensorDataset(torch.randn(rows, 5, 4), labels)


def sgd(*models):
    return torch.optim.SGD(
        [p for m in models for p in m.parameters()], lr=0.1, momentum=0.9, weight_decay=0.01
    )


def train(run, model, data, step, batch_size=8, optimizer=sgd):
    opt, losses = optimizer(run.model(model)), []
    for _, batch in run.loader(data, batch_size).steps(STEPS):
        opt.zero_grad()
        losses.append(step(*batch))
        opt.step()
    return weights(model), losses


def classify(run, model, data=None, **options):
    return train(
        run, model, data or points(), lambda x, y: run.backward(F.cross_entropy(model(x), y)), **options
    )


def token_mean(model, x, y):
    return F.cross_entropy(model(x).transpose(1, 2), y), (y != -100).sum()


@cases
def short_last_batch(run):
    return classify(run, mlp())


@cases
def batch_shorter_than_the_world(run):
    return classify(run, mlp(), points(17))


@cases
def token_mean_over_ragged_labels(run):
    model = mlp()
    return train(run, model, sentences(17), lambda x, y: run.backward(*token_mean(model, x, y)))


@cases
def rank_whose_labels_are_all_ignored(run):
    model = mlp()
    return train(run, model, sentences(ignored=range(4)), lambda x, y: run.backward(*token_mean(model, x, y)))


@cases
def rank_that_divides_zero_by_zero(run):
    model = mlp()

    def step(x, y):
        mask = y != -100
        return run.backward((model(x).square().sum(2) * mask).sum() / mask.sum(), mask.sum().item())

    return train(run, model, sentences(ignored=range(4, 8)), step)


@cases
def two_loss_terms_with_different_weights(run):
    model = mlp()

    def step(x, y):
        mask, out = y != -100, model(x)
        by_token = run.sum((out.square().sum(2) * mask).sum()) / run.sum(mask.sum())
        return run.backward(by_token + run.mean(*token_mean(model, x, y)) + 0.5 * run.mean(out.abs().mean()))

    return train(run, model, sentences(17, ignored=range(4)), step)


@cases
def summed_loss(run):
    model = mlp(4)
    return train(
        run,
        model,
        points(17),
        lambda x, y: run.backward(run.sum(F.mse_loss(model(x), x, reduction="sum")) / 50),
    )


@cases
def contrastive_loss_over_gather(run):
    model = nn.ModuleDict({"image": mlp(), "text": mlp()})
    model.scale = nn.Parameter(torch.tensor(1.0))

    def step(x, y):
        image, text = run.gather((model.image(x), model.text(x.flip(1))))
        logits = model.scale * image @ text.T
        return run.backward(
            F.cross_entropy(logits, torch.arange(len(logits))) + model.image(x).square().mean()
        )

    return train(run, model, points(18), step)


@cases
def microbatches(run):
    model = mlp()

    def step(*batch):
        return [run.backward(F.cross_entropy(model(x), y)) for x, y in run.microbatches(batch, 2)][-1]

    return train(run, model, points(23), step, batch_size=11)


@cases
def microbatches_with_a_token_mean(run):
    model = mlp()

    def step(*batch):
        return [run.backward(*token_mean(model, x, y)) for x, y in run.microbatches(batch, 1)][-1]

    return train(run, model, sentences(23, ignored=[0, 3, 10, 12]), step, batch_size=11)


@cases
def accumulation_over_several_backward_calls(run):
    model = run.model(mlp())
    opt = sgd(model)
    for step, (x, y) in run.loader(sentences(17), 8).steps(12):
        loss, tokens = token_mean(model, x, y)
        run.backward(loss / 3, tokens)
        if step % 3 == 2:
            opt.step()
            opt.zero_grad(set_to_none=step % 2 == 0)
    return weights(model)


@cases
def clipping(run):
    model = mlp()

    def step(x, y):
        run.backward(F.cross_entropy(model(x), y))
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    return train(run, model, points(), step)


@cases
def tied_weights(run):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return classify(run, model)


@cases
def branch_that_only_some_ranks_take(run):
    model = nn.ModuleDict({"common": mlp(), "rare": mlp(), "never": mlp()})

    def step(x, y):
        out, rare = model.common(x), x[:, 0] > 1.2
        if rare.any():
            out = out.index_add(0, rare.nonzero()[:, 0], model.rare(x[rare]))
        return run.backward(F.cross_entropy(out, y))

    return train(run, model, points(25), step)


@cases
def parameter_frozen_then_unfrozen(run):
    model, losses = mlp(), []
    model[0].requires_grad_(False)

    def step(x, y):
        model[0].requires_grad_(len(losses) >= 3)
        model[2].bias.requires_grad_(len(losses) < 7)
        losses.append(run.backward(F.cross_entropy(model(x), y)))
        return losses[-1]

    return train(run, model, points(), step)


@cases
def sparse_embedding(run):
    model = nn.Sequential(nn.EmbeddingBag(30, 3, sparse=True))
    data = TensorDataset(torch.randint(30, (17, 2)), torch.randint(3, (17,)))
    return classify(run, model, data, optimizer=lambda m: torch.optim.SparseAdam(list(m.parameters()), 0.1))


@cases
def gan(run, penalty=False):
    generator, critic = run.model(mlp(4)), run.model(mlp(1))
    generator_opt, critic_opt = sgd(generator), sgd(critic)
    for _, (real, _) in run.loader(points(17), 8).steps(STEPS):
        fake = generator(real.flip(1))
        loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean()
        if penalty:
            mixed = (real + fake.detach()).div(2).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            loss = loss + (slope.norm(dim=1) - 1).square().mean()
        critic_opt.zero_grad()
        run.backward(loss)
        critic_opt.step()
        generator_opt.zero_grad()
        run.backward(
            F.softplus(-critic(fake)).mean(), inputs=list(generator.parameters()) if penalty else None
        )
        generator_opt.step()
    return weights(generator, critic)


@cases
def gradient_penalty(run):
    return gan(run, penalty=True)


@cases
def frozen_teacher(run):
    student, teacher = mlp(), run.model(mlp().requires_grad_(False))
    return train(run, student, points(), lambda x, y: run.backward(F.mse_loss(student(x), teacher(x))))


@cases
def batches_from_split(run):
    model, data = run.model(mlp()), points()
    opt = sgd(model)
    for step in range(STEPS):
        x, y = run.split(lambda size=1 + step % 9: data[torch.randint(len(data), (size,))])
        opt.zero_grad()
        run.backward(F.cross_entropy(model(x), y))
        opt.step()
    return weights(model)


@cases
def evaluation_inside_the_training_loop(run):
    model, held_out = mlp(), run.loader(points(11), 5)

    def step(x, y):
        with torch.no_grad():
            total = sum(run.sum(F.cross_entropy(model(a), b, reduction="sum")) for a, b in held_out)
        return run.backward(run.mean(F.cross_entropy(model(x), y)) * total / 11)

    return train(run, model, points(), step)


def prefetching(run, before_forward, call):
    model = run.model(mlp())
    opt, batches = sgd(model), run.loader(points(), 9).steps(STEPS + 1)
    _, (x, y) = next(batches)
    for _ in range(STEPS):
        coming = next(batches) if before_forward else None
        loss = F.cross_entropy(call(model, x), y)
        _, (x, y) = coming or next(batches)
        opt.zero_grad()
        run.backward(loss + 0.01 * model[0].weight.square().sum())
        opt.step()
    return weights(model)


@cases
def next_batch_fetched_between_forward_and_backward(run):
    return prefetching(run, False, lambda model, x: model(x * 2))


@cases
def next_batch_fetched_after_a_forward_through_submodules(run):
    return prefetching(run, False, lambda model, x: model[2](model[0](x)))


@cases
def next_batch_fetched_before_forward(run):
    return prefetching(run, True, lambda model, x: model(x))


@cases
def loss_over_the_batches_of_two_loaders(run):
    model = run.model(mlp())
    opt, others = sgd(model), run.loader(points(13), 6).steps(STEPS)
    for _, (x, y) in run.loader(points(), 8).steps(STEPS):
        first = run.batch
        _, (a, b) = next(others)
        loss = run.mean(F.cross_entropy(model(a), b))
        with run.using(first):
            loss = loss + run.mean(F.cross_entropy(model(x), y))
        opt.zero_grad()
        run.backward(loss)
        opt.step()
    return weights(model)


@cases
def work_under_alone(run):
    model, held_out = mlp(), run.loader(points(11), 5)

    def step(x, y):
        score = 0.0
        if run.is_main:
            with run.alone():
                twin = copy.deepcopy(model)
                for a, b in held_out:
                    score += run.backward(F.cross_entropy(twin(a), b)).item()
        score = getattr(run, "broadcast", float)(score)
        return run.backward(F.cross_entropy(model(x), y) * score / 3)

    return train(run, model, points(), step)


@cases
def two_backward_calls_through_one_graph(run):
    model = mlp()

    def step(x, y):
        out = model(x)
        return run.backward(F.cross_entropy(out, y), retain_graph=True) + run.backward(out.square().mean())

    return train(run, model, points(), step)


@cases
def gradient_of_an_input(run):
    model = mlp()

    def step(x, y):
        x = x.clone().requires_grad_()
        run.backward(*token_mean(model, x, y))
        return run.gather(x.grad)

    return train(run, model, sentences(17), step)


@cases
def mixed_dtypes_and_layouts(run):
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Flatten())
    model.to(memory_format=torch.channels_last).unused = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    return classify(run, model, optimizer=lambda m: torch.optim.AdamW(m.parameters(), 0.01, fused=True))


def many_buckets(run, loss_of):
    model = nn.Sequential(nn.Linear(4, 12), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 3))
    with Patches() as patches:  # the middle weight fills a bucket
        patches.set(bucket_plan, plan=functools.partial(bucket_plan.plan, limit=1000), BUCKET_BYTES=1000)
        opt = torch.optim.SGD(run.model(model).parameters(), 0.001)
    for _, (x, y) in run.loader(points(9), 7).steps(2):
        opt.zero_grad()
        run.backward(loss_of(model, x, y))
        opt.step()
    return [p.grad.clone() for p in model.parameters()]


@cases
def many_buckets_around_a_gather(run):
    return many_buckets(run, lambda m, x, y: m[1:](m[0](x) - run.gather(m[0](x)).mean(0)).square().mean())


@cases
def many_buckets_under_reentrant_checkpoints(run):
    def loss_of(model, x, y):
        hidden = checkpoint(
            model[1], checkpoint(model[1], model[0](x), use_reentrant=True), use_reentrant=True
        )
        return F.cross_entropy(model[3](hidden), y)

    return many_buckets(run, loss_of)


@pytest.mark.parametrize(
    ("world", "n"), [(cases, 1), (cases, 3), (own_rows, 1), (own_rows, 4)], ids=["1", "3", "own-1", "own-4"]
)
@cases.each()
def test_ranks_match_plain_pytorch(case, world, n):
    results = world.results(case, n)
    assert distance(results[0], plain(case)) < 1e-9
    assert all(distance(result, results[0]) == 0 for result in results)
