"""Long rows: the `context` axis gives one rank's result, and divides the work and the activations."""

import functools

import architectures
import pytest
import shards
import torch
import torch.nn.functional as F
import transformers as hf
from ranks import THOROUGH, Cases, distance, error_of, on_ranks, plain, weights, whole
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from onemesh.tensor.sharded import axes_of, unwrap

CAUSAL, ENCODERS = (
    list(architectures.MODELS[kind]) for kind in (hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM)
)
ALL, FIVE = (*CAUSAL, *ENCODERS[:4]), ("llama", "gpt2", "qwen3_moe", "bert", "jamba")
MESHES = {"context=2": 2, "context=3": 3, "shard=2,context=2": 4, "context=2,tensor=2": 4}


@functools.cache
def outcomes(mesh, names, packs):
    options = {"collate": architectures.packed if packs else None, "shard": "," in (mesh or "")}
    return architectures.outcomes(MESHES.get(mesh, 1), names, mesh, **options)


def differing(mesh, names, packs):
    found, expected = outcomes(mesh, names, packs), outcomes(None, names, packs)
    return {
        name: one.said
        for name, one in found.items()
        if one.said or not distance(one.weights, expected[name].weights) < 1e-6
    }


SETTINGS = [(mesh, packs) for mesh in MESHES for packs in (False, True)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("mesh", "packs"), SETTINGS if THOROUGH else SETTINGS[5:7])
def test_five_architectures_are_exact(mesh, packs):
    assert differing(mesh, FIVE, packs) == {}


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("mesh", "packs"), SETTINGS[:6] if THOROUGH else SETTINGS[2:3])
def test_the_others_are_too(mesh, packs):
    assert len(ALL) >= 25
    assert differing(mesh, tuple(name for name in ALL if name not in FIVE), packs) == {}


cases = Cases(mesh="context=3")


def layer_on_stretches(run, layer, call, length=20):
    run.model(layer)
    x = run.split(torch.randn(2, length, 12))
    with shards.calls() as calls:
        y = call(layer, x)
    y.sin().mean().backward()
    return (shards.whole(y), [p.grad for p in layer.parameters()]), calls


@cases
def convolutions_need_only_their_neighbours_last_positions(run):
    found = []
    for options in (
        {},
        {"padding": 3, "groups": 12},
        {"stride": 2, "padding": 1},
        {"padding": "same", "dilation": 2},
    ):
        with run.using(None):
            result, calls = layer_on_stretches(run, nn.Conv1d(12, 12, 3, **options), lambda f, x: f(x.mT))
        assert sum(size for _, size in calls) <= 2 * 12 * 4
        found.append(result)
    return found


@cases
def attention_of_every_kind(run):
    def attend(heads, key_heads, layer, x, **options):
        q, k = (each.unflatten(2, (-1, 2)).transpose(1, 2) for each in (layer(x), x))
        return F.scaled_dot_product_attention(
            q[:, :heads], *[k[:, :key_heads]] * 2, enable_gqa=True, **options
        )

    found, window = [], (torch.arange(20)[:, None] - torch.arange(20)).abs() < 3
    for heads in (6, 6), (6, 2), (4, 2), (2, 1):
        for options in {}, {"is_causal": True}, {"attn_mask": window}:
            with run.using(None):
                found.append(
                    layer_on_stretches(run, nn.Linear(12, 12), functools.partial(attend, *heads, **options))[
                        0
                    ]
                )
    return found


@cases
def recurrence_and_running_sums(run):
    return layer_on_stretches(
        run, nn.LSTM(12, 4, batch_first=True), lambda f, x: f(x.cumsum(1))[0].cumsum(1)
    )[0]


@cases
def in_microbatches(run):
    model, ids = run.model(nn.Embedding(9, 9)), torch.randint(9, (4, 7))
    for part in run.microbatches(run.split(ids), 1):
        assert run.world_size == 1 or "context" in [axis.name for axis in axes_of(unwrap(part)[1])]
        run.backward(
            F.cross_entropy(model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten(), ignore_index=3)
        )
    return model.weight.grad


@cases
def a_penalty_on_sharded_weights(run):
    model = run.model(nn.Embedding(9, 9), shard=True)
    loss = model(run.split(torch.randint(9, (2, 7)))).square().mean()
    (loss + model.weight.norm() + model.weight.max()).backward()
    return whole(model.weight.grad)


@cases.each()
def test_three_stretches_match_plain_pytorch(case):
    for found in cases.results(case, 3):
        shards.assert_same(found, plain(case))


def test_the_loader_finds_the_tokens_or_is_told():
    def case(run):
        rows = [
            {"ids": torch.arange(6), "image": torch.ones(3, 8, 8), "label": 1, "mel": torch.ones(4, 6)}
        ] * 2
        found = []
        for dim in None, -1:
            (batch,) = run.loader(rows, 2, sequence_dim=dim)
            found.append([list(unwrap(x)[0].shape) for x in batch.values()])
        return found, run.mesh.mesh_dim_names, error_of(lambda: list(run.loader(rows, 2, sequence_dim=4)))

    found, names, error = on_ranks(2, case, mesh="context=2")[0]
    assert found == [[[2, 3], [2, 3, 8, 8], [2], [2, 4, 3]], [[2, 3], [2, 3, 8, 4], [2], [2, 4, 3]]]
    assert names == ("replicate", "shard", "context", "tensor")
    assert "sequence_dim=4 must be a dim" in error


def work_and_activations(run, padded=False, **options):
    sizes = {"vocab_size": 250, "hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, use_cache=False, **options)
    model, saved = run.model(hf.LlamaForCausalLM(config), shard=run.world_size > 1), {}
    ids, mask = run.split((torch.randint(250, (1, 1024)), torch.arange(1024)[None] < 1024 - 9 * padded))

    def note(x):
        if not isinstance(x, nn.Parameter) and not isinstance(x._base, nn.Parameter):
            saved[x.untyped_storage()] = x.untyped_storage().nbytes()
        return x

    def of_attention(query, key, *args, **options):  # torch counts only the GPU's kernels
        return 4 * query[0] * query[1] * query[2] * key[2] * query[3]

    attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: of_attention}
    with (
        FlopCounterMode(display=False, custom_mapping=attention) as flops,
        torch.autograd.graph.saved_tensors_hooks(note, lambda x: x),
    ):
        model(ids, attention_mask=mask, labels=ids)
    return torch.tensor([flops.get_total_flops(), sum(saved.values())])


def test_the_busiest_of_four_ranks_does_and_holds_its_share():
    def case(run):
        return torch.stack([work_and_activations(run, padded) for padded in (False, True)])

    shares = torch.stack(on_ranks(4, case, mesh="context=4")).amax(0) / on_ranks(1, case)[0]
    assert shares.max() <= 0.35


def test_with_the_tensor_axis_no_rank_repeats_attention_or_a_tied_head():
    case = functools.partial(work_and_activations, tie_word_embeddings=True)
    assert (torch.stack(on_ranks(4, case, mesh="context=2,tensor=2")).amax(0) / on_ranks(1, case)[0])[
        0
    ] <= 0.26


def test_a_checkpoint_resumes_with_the_axis_and_without(tmp_path):
    def case(run, folder, steps):
        model = run.model(
            nn.Sequential(nn.Embedding(9, 4), nn.Dropout(), nn.Linear(4, 9)).double(), shard=True
        )
        opt, data = (
            torch.optim.AdamW(model.parameters()),
            run.loader(torch.randint(9, (12, 6)), 3, shuffle=True),
        )
        run.resume(tmp_path / folder, state := {"model": model, "opt": opt, "data": data})
        for _, ids in data.steps(steps):
            opt.zero_grad()
            F.cross_entropy(model(ids).mT, ids).backward()
            opt.step()
        run.save(tmp_path / folder, state)
        return weights(model)

    for steps, mesh in enumerate(["context=2", None, "context=2"], 1):
        found = on_ranks(2, functools.partial(case, folder="many", steps=steps), mesh=mesh)[0]
    assert distance(found, on_ranks(1, functools.partial(case, folder="one", steps=3))[0]) < 1e-9
