"""A model that is built on `meta` has the values of one that is built on the device, or is refused."""

import copy
import math
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from ranks import Cases, error_of, float64, whole
from torch import nn
from torch.nn.init import orthogonal_
from transformer_zoo import SIZES, gpt2, llama, t5, vit

import onemesh as om

cases = Cases()


class Custom(nn.Module):
    """Sets its values in the ways that models do."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 4) * 0.02)
        self.embed = nn.Embedding(5, 4, padding_idx=1)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
        self.apply(self._init_weights)
        nn.init.zeros_(self.layers[0].weight)
        self.layers[1].weight.data.mul_(1 / math.sqrt(8))
        self.layers[1].bias.data[2:] = -1.5
        self.layers[2].weight.data = torch.eye(4).flip(0)
        orthogonal_(self.layers[3].weight)
        nn.init.trunc_normal_(self.layers[4].weight[:2], std=0.5, a=-0.6, b=0.6)
        self.layers[5].bias.data.copy_(torch.from_numpy(np.arange(4.0)))
        self.layers.append(copy.deepcopy(self.layers[4]))
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))
        self.scale.no_decay = True
        self.halves = nn.Parameter(torch.empty(4))
        self.halves.data[:2], self.halves.data[2:] = 1, torch.tensor([2.0, 3.0])
        self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).tril())
        self.register_buffer("turns", torch.polar(torch.ones(3), torch.arange(3.0)), persistent=False)
        self.register_buffer("order", torch.randperm(7))
        self.register_buffer("fixed", torch.rand(3, generator=torch.Generator().manual_seed(5)))
        with torch.random.fork_rng():
            torch.manual_seed(7)
            self.register_buffer("seeded", torch.randn(3))
        self.table, self.tables = torch.linspace(0, 1, 3), [torch.full((2,), 3), None]
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3))
        nn.init.dirac_(self.normed.parametrizations.weight.original1)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            module.weight.data.normal_(0, 0.02)

    def forward(self, x):
        return x


class ZeroHead(hf.LlamaForCausalLM):
    def __init__(self):
        super().__init__(hf.LlamaConfig(vocab_size=22, **SIZES))
        self.model.norm.weight.data.fill_(3)
        self.lm_head.weight.data.mul_(0.1)


def twice_from_one_seed():
    return nn.Sequential(*((torch.manual_seed(3), nn.Linear(2, 2))[1] for _ in range(2)))


def lora(base):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"])
    return peft.get_peft_model(base, config)


MODELS = {
    "custom": Custom,
    "gpt2": gpt2,
    "llama": llama,
    "t5": t5,
    "vit": vit,
    "a subclass": ZeroHead,
    "lora": lambda: lora(llama()),
    "torch's": lambda: nn.Sequential(nn.Transformer(4, 2, 2, 1, 6, batch_first=True), nn.BatchNorm1d(3)),
    "seeded": twice_from_one_seed,
}


def values(model):
    found = {name: whole(tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    return found | ({"attributes": [model.table, model.tables[0]]} if isinstance(model, Custom) else {})


@cases
def built_on_meta(run):
    found = {}
    for name, make in MODELS.items():
        torch.manual_seed(1)
        with torch.device("meta"):
            model = make()
        found[name] = values(run.model(model, shard=True))
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2))
        model.register_buffer("mask", torch.empty(3, dtype=torch.bool))
    assert "mask was on the meta device" in error_of(lambda: run.model(model, shard=True)(torch.ones(2)))
    return found


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_values_are_those_of_plain_pytorch(name, ranks):
    with float64():
        torch.manual_seed(1)
        expected = values(MODELS[name]())
    for found in cases.results(built_on_meta, ranks):
        torch.testing.assert_close(found[name], expected, rtol=0, atol=0)


@cases
def whole_weights_while_placing(run):
    made, most = [], []

    def note(module, name, weight):
        if type(weight) is nn.Parameter and not weight.is_meta:
            made.append(weakref.ref(weight))
            most.append(sum(each() is not None for each in made))

    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(6)))
    with nn.modules.module.register_module_parameter_registration_hook(note):
        run.model(model, shard=True)
    return max(most)


def test_a_block_is_sharded_and_freed_before_the_next_is_made():
    assert (cases.results(whole_weights_while_placing, 2), cases.results(whole_weights_while_placing, 1)) == (
        [1, 1],
        [6],
    )


@pytest.fixture
def run():
    with om.Run(device="cpu") as run:
        yield run


def test_changes_after_the_block_count_and_two_models_are_placed_in_any_order(run):
    def build(device):
        torch.manual_seed(0)
        with torch.device(device):
            first, second = Custom(), nn.Sequential(nn.Linear(3, 3), nn.LSTM(3, 2))
        second[0].bias.data.fill_(2)
        if torch.__version__ >= "2.13":  # in 2.11 it draws on the CPU at once, ahead of the recorded draws
            nn.init.sparse_(second[0].weight, 0.5)
        return first, second.bfloat16()

    expected, (first, second) = build("cpu"), build("meta")
    run.model(first)
    second[1].bias_hh_l0.data.zero_()
    expected[1][1].bias_hh_l0.data.zero_()
    run.model(second)
    torch.testing.assert_close([values(first), values(second)], list(map(values, expected)), rtol=0, atol=0)
    assert first.scale.no_decay and first.head.weight is first.embed.weight
    second(torch.ones(1, 3, dtype=torch.bfloat16))


def test_a_device_argument_does_as_the_block(run):
    model = nn.Linear(2, 2, device="meta")
    model.bias.data.fill_(3)
    assert run.model(model).bias.tolist() == [3, 3] and 0 < model.weight.abs().max() < 1


def test_nothing_is_watched_once_the_models_are_placed_or_one_runs(run):
    def watching():
        return torch._C._len_torch_dispatch_stack() > 0 or "is_meta" in vars(torch.Tensor)

    with torch.device("meta"):
        model = nn.Linear(2, 2)
    assert watching()
    run.model(model)
    assert not watching()
    with torch.device("meta"):
        late = Custom()
    model(torch.ones(2))
    assert not watching()
    assert "before any model runs" in error_of(lambda: run.model(late)(torch.ones(1)))


def test_a_forward_that_sets_a_buffer_still_compiles_to_one_graph(run):
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean = self.running_mean + x
            return self.running_mean

    model = torch.compile(Counting(2), backend="eager", fullgraph=True)
    assert [model(torch.ones(2)).tolist() for _ in range(2)] == [[1, 1], [2, 2]]


def test_transformers_own_uses_of_meta_are_left_as_they_are(run, tmp_path):
    saved = llama()
    saved.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = llama()
    torch.testing.assert_close(values(type(saved).from_pretrained(tmp_path)), values(saved))
    model.to_empty(device="cpu").lm_head.weight.data.fill_(9)
    model.init_weights()
    assert model.lm_head.weight.abs().max() < 1


def test_what_init_leaves_empty_comes_from_reset_parameters(run):
    class Later(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.scale = nn.Parameter(torch.empty(2)), nn.Parameter(torch.ones(2))

        def reset_parameters(self):
            nn.init.constant_(self.gate, 4)
            nn.init.zeros_(self.scale)

    with torch.device("meta"):
        model = Later()
    assert [p.tolist() for p in run.model(model).parameters()] == [[4, 4], [1, 1]]


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_data_that_torch_drops_is_refused_and_the_cure_works(run, device):
    with torch.device("meta"):
        model = nn.ModuleDict({"head": nn.Linear(2, 2)})
        model.head.bias.data.copy_(model.head.bias.new_tensor([1, 2], device=device))
    run.model(model)
    if device == "meta":
        assert "head.bias was on the meta device" in error_of(lambda: model.head(torch.zeros(2)))
        model.head.load_state_dict({"bias": torch.tensor([1.0, 2])}, strict=False)
    assert model.head(torch.zeros(2)).tolist() == [1, 2]


def test_of_a_model_from_before_the_run_only_a_librarys_values_are_trusted():
    class Scaled(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 2))
            self[0].weight.data.zero_()

    with torch.device("meta"):
        ours, changed, theirs = Scaled(), nn.Linear(2, 2), lora(llama())
        nn.init.zeros_(changed.weight)
    with om.Run(device="cpu") as run:
        assert "after `om.Run()`" in error_of(lambda: run.model(changed))
        assert "0.weight was on the meta device" in error_of(lambda: run.model(ours)(torch.ones(2)))
        ours.load_state_dict(Scaled().state_dict())
        assert torch.equal(ours(torch.ones(2)), ours[0].bias)
        ids = torch.ones(1, 2, dtype=torch.long)
        adapted = run.model(theirs).eval()(ids).logits
        with theirs.disable_adapter():
            assert torch.equal(theirs(ids).logits, adapted)
