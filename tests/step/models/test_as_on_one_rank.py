"""What a script does on one rank, it may do to a sharded model, on any mesh."""

import copy
import pickle

import torch
import torch.nn.functional as F
import transformers as hf
from ranks import Cases, distance, weights, whole
from torch import nn
from torch.nn.utils import prune
from transformer_zoo import Handwritten, gpt2

cases, own_rows = Cases(mesh="tensor=2"), Cases(mesh="tensor=2", exact=False)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def fit(run, opt, loss_of, rows=None, after=lambda: None):
    """Three steps, the last on one row."""
    seen = []
    for x in run.loader(torch.randn(11, 4) if rows is None else rows, 5):
        opt.zero_grad()
        (loss := loss_of(x)).backward()
        seen += [loss.detach(), after()]
        opt.step()
    return seen


def tokens():
    return torch.randint(22, (11, 5))


def handwritten(run, **options):
    model = run.model(Handwritten(), shard=True, **options).eval()
    return model, torch.optim.SGD(model.parameters(), 0.1)


@cases
def shards_and_plain_parameters_in_one_optimizer(run):
    seen = []
    for options in ({"foreach": True}, {"fused": True}):
        model = nn.Sequential(run.model(mlp(), shard=True), run.model(nn.Linear(4, 1)))
        opt = torch.optim.AdamW(model.parameters(), 0.01, **options)

        def clip(model=model):
            nn.utils.clip_grad_value_(model.parameters(), 0.05, foreach=True)
            largest = nn.utils.get_total_norm([p.grad for p in model.parameters()], torch.inf)
            return largest, torch.tensor(nn.utils.clip_grad_norm_(model.parameters(), 0.01).numpy())

        seen += [fit(run, opt, lambda x, model=model: model(x).square().mean(), after=clip), weights(model)]
    return seen


@cases
def figures_of_a_parameter_are_those_of_the_whole(run):
    model, opt = handwritten(run)
    w = model.layers[0].qkv.weight

    def figures():
        found = [w.norm(), w.grad.norm(1), w.abs().max(), w.mean(), w.std(), (w.grad**2).sum(), w.T[1, 2]]
        found += [
            *torch._foreach_norm([w, model.head.bias]),
            w.detach().flatten().median(),
            (w @ w.T).trace(),
        ]
        return torch.tensor([*(x.item() for x in found), w.detach().numpy()[3, 3], float(f"{w.sum():.12f}")])

    return fit(run, opt, lambda ids: model(ids).square().mean(), tokens(), figures)


@cases
def changes_in_place_reach_the_shards(run):
    model, _ = handwritten(run)
    model(tokens())  # keeps the weights outside the blocks for a backward
    model.embed.weight.data[3].zero_()
    model.head.weight.data = model.head.weight.data * 2
    nn.init.orthogonal_(model.layers[0].qkv.weight)
    nn.init.orthogonal_(model.layers[0].mlp[3].weight)  # wider than high
    nn.init.normal_(model.layers[1].out.weight)
    with torch.no_grad():
        model.layers[1].qkv.bias[5:30] = 1
        model.head.bias.copy_(torch.arange(22.0)).add_(torch.randn_like(model.head.bias))
    return model.to(run.device)(tokens()).detach(), weights(model)


@cases
def weights_are_swapped_through_data(run):
    model, opt = handwritten(run)
    parameters, state = list(model.parameters()), model.state_dict()
    averages, kept = [p.data * 0.5 for p in parameters], [p.data for p in parameters]
    seen = []
    for values in averages, kept:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
        seen.append(fit(run, opt, lambda ids: model(ids).square().mean(), tokens()))
    return seen, weights(model), [whole(x) for x in (*averages, *kept, *state.values())]


@cases
def inference_mode_before_training_and_a_pickled_state(run):
    model, opt = handwritten(run)
    with torch.inference_mode():
        before = model(tokens())
    fit(run, opt, lambda ids: model(ids).square().mean(), tokens())
    return before, pickle.loads(pickle.dumps(model.state_dict()))


@cases
def gradient_hooks_and_pruning(run):
    model, mask = Handwritten().eval(), torch.rand(48, 16) > 0.5
    model.layers[0].qkv.weight.register_hook(lambda gradient: gradient * mask)
    early = model.layers[0].out.weight.register_hook(torch.zeros_like)
    run.model(model, shard=True)
    early.remove()
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    model.head.bias.register_hook(torch.zeros_like).remove()
    prune.l1_unstructured(model.layers[1].out, "weight", 0.5)
    opt = torch.optim.SGD(run.model(model, shard=True).parameters(), 0.5)
    fit(run, opt, lambda ids: model(ids).square().mean(), tokens())
    assert run.world_size == 1 or not model.head.bias.detach().numpy().flags.writeable
    return weights(model)


@cases
def a_penalty_on_the_weights(run):
    model, opt = handwritten(run)
    some = model.head.weight, model.layers[0].qkv.weight, model.layers[1].norm.bias

    def loss_of(ids):
        loss = model(ids).square().mean()
        return loss + 0.01 * sum(p.square().sum() + p.norm() + p.max() for p in some)

    return fit(run, opt, loss_of, tokens()), weights(model)


@cases
def optimizers_that_work_on_whole_matrices(run):
    seen = []
    for kind in (torch.optim.Muon, torch.optim.Adafactor):
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 4, bias=kind is not torch.optim.Muon))
        opt = kind(run.model(model, shard=True).parameters(), 0.02)
        seen += [fit(run, opt, lambda x, model=model: (model(x) - x).square().mean()), weights(model)]
    return seen


@cases
def the_body_and_the_head_apart(run):
    config = hf.GPT2Config(vocab_size=22, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = run.model(hf.GPT2LMHeadModel(config), shard=True).eval()

    def loss_of(ids):
        hidden = model.transformer(inputs_embeds=model.get_input_embeddings()(ids)).last_hidden_state
        chunks = [model.lm_head(hidden[:, :2]), model.lm_head(hidden[:, 2:4])]
        return F.cross_entropy(torch.cat([*chunks, F.linear(hidden[:, 4:], model.lm_head.weight)], 1).mT, ids)

    seen = fit(run, torch.optim.SGD(model.parameters(), 0.1), loss_of, tokens())
    with torch.no_grad():
        return seen, loss_of(tokens()), weights(model)


class TwoTowers(nn.Module):
    """Only rows with a positive first entry have a picture."""

    def __init__(self):
        super().__init__()
        self.eyes, self.bridge = nn.ModuleList([nn.Linear(4, 3), nn.Linear(3, 2)]), nn.Linear(2, 4)
        self.trunk = nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        sees = x[:, 0] > 0
        if sees.any():
            x = x.index_put((sees,), self.bridge(self.eyes[1](self.eyes[0](x[sees]))))
        return self.trunk[1](self.trunk[0](x))


@own_rows
@cases
def a_tower_that_only_some_ranks_need(run):
    rows, seen = torch.randn(11, 4), []
    rows[:, 0] = torch.tensor([1, 1, -1, -1, -1, -1, -1, -1, -1, 1, 1])
    for frozen in ((), ("eyes",), ("trunk",)):
        model = TwoTowers()
        for name in frozen:
            getattr(model, name).requires_grad_(False)
        opt = torch.optim.AdamW(run.model(model, shard=True).parameters(), 0.01)
        for x in run.loader(rows, 5):
            opt.zero_grad()
            seen.append(run.backward(model(x).square().mean()))  # a rank's own rows may reach no weight
            opt.step()
        with torch.no_grad():
            seen += [run.gather(model(run.split(rows[:5]))), weights(model)]
    return seen


@cases
def the_checkpoints_of_transformers(run):
    seen = []
    for reentrant in False, True:
        model = run.model(gpt2(), shard=True).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

        def loss_of(ids, model=model):
            return (model(ids).logits * model(ids.flip(1)).logits).mean()

        seen += [fit(run, torch.optim.SGD(model.parameters(), 0.5), loss_of, tokens()), weights(model)]
    return seen


@cases
def two_models_with_a_backward_each(run):
    maker, judge = (run.model(mlp(), shard=True) for _ in range(2))
    opts = [torch.optim.SGD(model.parameters(), 0.1) for model in (judge, maker)]
    for x in run.loader(torch.randn(11, 4), 5):
        made = maker(x)
        for opt, given in zip(opts, (made.detach(), made), strict=True):
            opt.zero_grad()
            (judge(given) - judge(x)).square().mean().backward()
            opt.step()
    return weights(maker, judge)


@cases
def layerdrop(run):
    config = hf.Wav2Vec2Config(
        hidden_size=8,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=8,
        conv_dim=(8,),
        conv_stride=(4,),
        conv_kernel=(8,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        layerdrop=0.5,
    )
    model = run.model(hf.Wav2Vec2Model(config), shard=True).train()
    opt = torch.optim.SGD(model.parameters(), 0.1)
    return fit(run, opt, lambda x: model(x).last_hidden_state[..., 0].mean(), torch.randn(11, 30))


@cases
def placing_again_after_adding_and_replacing_parameters(run):
    model = run.model(mlp(), shard=True)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    fit(run, opt, lambda x: model(x).square().mean())
    model.append(nn.Linear(4, 1))
    model[0].bias = nn.Parameter(torch.ones(6))
    run.model(model, shard=True)
    opt.add_param_group({"params": [*model[3].parameters(), model[0].bias]})
    return fit(run, opt, lambda x: model(x).square().mean()), weights(model)


@cases
def mixed_dtypes_in_a_block(run):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = nn.Linear(4, 4), nn.Parameter(torch.ones(4, dtype=torch.float32))

        def forward(self, x):
            return self.wide(x) * self.narrow

    model = run.model(nn.Sequential(Mixed(), Mixed()), shard=True)
    model(run.split(torch.randn(5, 4))).square().mean().backward()
    assert all(p.grad.dtype == p.dtype for p in model.parameters())
    gradients = [p.grad.flatten() for p in model.parameters()]
    return [g.clone() if g.dtype == torch.float64 else g.round(decimals=4) for g in gradients]


@cases
def recomputed_blocks_keep_their_statistics_and_their_keys(run):
    run.model(mlp(), shard=True)  # so that the `tensor` axis is in use
    block = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 4))
    model, seen, calls = run.model(nn.Sequential(block, copy.deepcopy(block))), [], []
    start, x = copy.deepcopy(model.state_dict()), run.split(torch.randn(6, 4))
    model[0][0].register_forward_hook(lambda *_: calls.append(1))
    for options in ({}, {"recompute": True}, {"recompute": True, "shard": True, "offload": True}):
        run.model(model, **options).load_state_dict(start)
        model.zero_grad()
        calls.clear()
        torch.manual_seed(0)
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert len(calls) == 1 + bool(options)
        seen.append(weights(model))
    assert max(distance(each, seen[0]) for each in seen) < 1e-12
    return seen


@cases.each()
def test_a_mesh_matches_one_rank(case):
    assert all(distance(found, cases.results(case, 1)) < 1e-9 for found in cases.results(case, 4))


def test_with_rows_of_their_own_ranks_may_skip_a_list_of_blocks():
    (expected,) = cases.results(case := a_tower_that_only_some_ranks_need, 1)
    assert all(distance(found, expected) < 1e-9 for found in own_rows.results(case, 4))
