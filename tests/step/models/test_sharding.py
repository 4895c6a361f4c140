"""Sharded models: what they hold, how they start, and what they refuse."""

from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from ranks import Cases, distance, error_of, on_ranks, weights, whole
from torch import nn
from transformers import GPT2LMHeadModel

import onemesh as om
from onemesh.job.comm.group import Group
from onemesh.step.models import find_blocks

cases, checks = Cases(), Cases()
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(3, 5), nn.ModuleList(nn.Linear(5, 5) for _ in range(2))

    def forward(self, x, skip=None):
        x = self.first(x)
        for number, layer in enumerate(self.layers):
            x = x if number == skip else layer(x).relu_()
        return x


def gpt2():
    sizes = {"vocab_size": 13, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1, pad_token_id=0))


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.layer, self.change, self.calls = nn.Linear(5, 5), change, 0
        self.average = nn.Parameter(torch.zeros(5, 5), requires_grad=False)

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            self.change(self)
        return self.layer(x) + x @ self.average


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


CHANGES = (
    lambda block: block.layer.weight.clamp_(-0.2, 0.2),
    lambda block: block.layer.weight.data.mul_(0.9),
    lambda block: block.average.lerp_(block.layer.weight, 0.5),
    lambda block: block.calls == 3 and block.layer.bias.data[3:].zero_(),
    lambda block: torch._foreach_add_(list(block.parameters()), 0.1),
    lambda block: block.average[1:].data.add_(0.1),
    lambda block: torch.tanh(block.layer.bias, out=block.layer.bias),
)


@cases
def a_forward_changes_its_weights(run):
    seen = []
    for options, changes in ({}, CHANGES), ({"recompute": True}, CHANGES[:1]):
        model = Changing(CHANGES[1])
        model.layer = nn.Sequential(*map(Changing, changes))
        model.change = lambda root: root.average.add_(0.1)
        opt = torch.optim.SGD(run.model(model, shard=True, **options).parameters(), 0.01)
        for _, x in run.loader(torch.randn(7, 5), 4).steps(4):
            opt.zero_grad()
            seen.append(run.backward(model(x).square().mean()))
            opt.step()
        with torch.inference_mode():
            seen.append(model(torch.ones(5)))
        seen.append(weights(model))
    return seen


@cases
def a_change_that_the_shards_cannot_keep_is_refused_and_the_cure_works(run):
    def replace(block):
        block.layer.weight.data = block.layer.weight.data.clamp(0)

    table, stale = nn.Embedding(7, 5, max_norm=1.0), run.model(Changing(None), shard=True)
    stale.change = lambda _, shard=stale.average: shard.add_(1)
    refused = {
        "differently on each rank": (nn.Sequential(table), torch.tensor([6 - run.rank])),
        "weight.data.copy_(new)": (nn.Sequential(Changing(replace)), torch.ones(5)),
        "the shard, and not": (stale, torch.ones(5)),
    }
    for text, (model, x) in refused.items() if run.world_size > 1 else ():
        assert text in error_of(lambda model=model, x=x: run.model(model, shard=True)(x))
    torch.manual_seed(0)
    table = run.model(nn.Embedding(7, 5), shard=True)
    table.weight.data.renorm_(2, 0, 1.0)
    assert whole(table.weight).norm(dim=1).max() <= 1
    return weights(table)


@cases
def an_embedding_that_renormalises_the_batchs_words(run):
    model = run.model(nn.Sequential(nn.Embedding(7, 5, max_norm=1.0), nn.Linear(5, 1)), shard=True)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for ids in run.loader(torch.tensor([6, 0, 3, 1, 5]), 4):
        opt.zero_grad()
        model(ids).square().mean().backward()
        opt.step()
    return weights(model)


@cases
def a_weight_in_a_custom_function_and_one_that_the_batch_updates(run):
    model, x = run.model(Stack(), shard=True), run.split(torch.randn(4, 3))
    Product.apply(model(x), model.layers[0].weight).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.first.weight.data[1:] = x
    model.first.weight.data.index_add_(0, x.argmax(1), x)
    return weights(model)


@cases
def microbatches_clipping_and_unfreezing(run):
    model = Stack()
    model.scale = nn.Parameter(torch.tensor(1.0))
    model.layers[0].bias.requires_grad_(False)
    run.model(model, shard=[nn.Linear])
    opt, norms = torch.optim.AdamW(model.parameters(), 0.01, foreach=True), []
    for step, batch in run.loader(torch.randn(15, 2, 3), 7).steps(6):
        model.layers[0].bias.requires_grad_(step >= 2)
        opt.zero_grad()
        for x in run.microbatches(batch, 2):
            run.backward(model.scale * model(x).square().mean())
        norms.append(torch.tensor(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()))
        opt.step()
        with torch.no_grad():
            norms.append(model(batch).mean())
    return weights(model), norms


def lora(run, shard):
    model = peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1))
    opt = torch.optim.SGD(run.model(model, shard=shard).parameters(), 0.5)
    for _, ids in run.loader(torch.randint(2, 13, (9, 6)), 4).steps(4):
        opt.zero_grad()
        F.cross_entropy(model(ids).logits[:, :-1].transpose(1, 2), ids[:, 1:]).backward()
        opt.step()

    def pad_left(prompts):
        return nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side="left")

    prompts, texts = [torch.randint(2, 13, (length,)) for length in (1, 2, 6, 3, 4)], []
    for ids in run.loader(prompts, 4, collate_fn=pad_left):
        out = model.eval().generate(input_ids=ids, attention_mask=ids != 0, max_new_tokens=9, do_sample=True)
        texts += [row[row != 0].tolist() for row in out]
    assert len({len(text) - len(prompt) for text, prompt in zip(texts, prompts, strict=True)}) > 1
    return weights(model), [torch.tensor(text) for text in texts]


@cases
def lora_trains_and_generates(run):
    return lora(run, False)


@cases
def sharded_lora_trains_and_generates(run):
    return lora(run, True)


@cases.each()
@pytest.mark.quick
def test_three_ranks_match_one(case):
    assert all(distance(found, cases.results(case, 1)) < 1e-9 for found in cases.results(case, 3))


@checks
def each_rank_holds_its_share_and_mistakes_are_refused(run):
    model = Stack()
    early = torch.optim.SGD(model.parameters())
    run.model(model, shard=True)
    assert "make the optimizer after" in error_of(early.step)
    with run.alone():
        assert "cannot run under `run.alone()`" in error_of(lambda: model(torch.ones(3)))
    assert [len(p.to_local()) for p in model.parameters()] == [3 - run.rank] * 6
    x = torch.ones(1, 3, requires_grad=True)
    assert "needs shard=False" in error_of(lambda: torch.autograd.grad(model(x).sum(), x))


@checks
def on_a_batch_the_hosts_meet_once_for_the_model(run):
    model, counts = run.model(Stack(), shard=True), []
    for x in run.split(torch.ones(2, 3)), torch.ones(1, 3):
        with mock.patch.object(Group, "fold", autospec=True, side_effect=Group.fold) as fold:
            model(x).sum().backward()
        counts.append(sum("a sharded Stack" in call.args for call in fold.call_args_list))
    assert counts == [1, 3]


@checks.each()
def test_on_two_ranks(case):
    assert checks.results(case, 2) == [None] * 2


@pytest.mark.parametrize(("skips", "blocks"), [((0, 1), True), ((None, 1), True), ((0, None), [nn.Linear])])
def test_a_block_that_only_some_ranks_run_is_named(skips, blocks):
    with pytest.raises(om.Error, match=r"sharded block layers\.1"):
        on_ranks(2, lambda run: run.model(Stack(), shard=blocks)(torch.ones(1, 3), skip=skips[run.rank]))


@pytest.mark.parametrize("mesh", ["shard=2", "tensor=2"])
def test_a_rank_that_calls_the_model_alone_is_named(mesh):
    def case(run):
        model, ids = run.model(gpt2(), shard=True), run.split(torch.ones(2, 3).long())

        def step():
            if run.is_main:
                model(ids)
            model(ids)

        return error_of(step)

    assert all("must call a sharded GPT2LMHeadModel together" in x for x in on_ranks(2, case, mesh=mesh))


@pytest.mark.parametrize(("n", "precision"), [(1, "fp32"), (2, "fp32"), (2, "bf16")])
def test_recomputing_refuses_to_change_a_weight_twice(n, precision):
    def case(run):
        model = run.model(nn.Sequential(Changing(CHANGES[1])), shard=True, recompute=True)
        return error_of(model(torch.ones(5)).sum().backward)

    assert all("would change its layer.weight twice" in x for x in on_ranks(n, case, precision=precision))


def test_a_meta_tensor_that_nothing_sets_is_named():
    model = Stack()
    model.gate = nn.Parameter(torch.empty(2, device="meta"))
    with om.Run(device="cpu") as run:
        assert "gate was on the meta device" in error_of(lambda: run.model(model)(torch.ones(3)))
        model.gate.data.zero_()
        model(torch.ones(3))


def test_blocks_are_the_members_of_the_outermost_lists():
    model = Stack()
    model.experts = nn.ModuleList([nn.Linear(2, 2)])
    assert list(find_blocks.find(model, True)) == ["layers.0", "layers.1"]
    model.layers[1].bias = model.first.bias
    assert list(find_blocks.find(model, True)) == ["layers.0"]
    assert list(find_blocks.find(gpt2(), True)) == ["transformer.h.0", "transformer.h.1"]
