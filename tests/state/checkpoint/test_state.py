"""What a state may hold, and what happens when a checkpoint does not fit it."""

import copy
import math
import pathlib
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from state.checkpoint.support import Net, load, same, save, train, weights, world
from torch import nn

import onemesh as om
from onemesh.state.checkpoint import Checkpoints, encoding


def test_plain_values_come_back_with_their_types(tmp_path):
    plain = {
        "keys": {1: "a", (2, "b"): None, 0.5: True, "tensor": "not one"},
        "floats": [math.inf, -math.inf, math.nan, -0.0, 1e-320, 0.1, 2.0],
        "huge": -(7**200),
        "containers": [
            Counter({3: 2}),
            OrderedDict(b=1, a=2),
            deque([1], 3),
            defaultdict(list, a=[1]),
            {1, 2},
        ],
        "leaves": (
            b"\x00\xff",
            bytes(range(256)) * 3,
            1 - 2j,
            range(1, 9, 2),
            pathlib.Path("a/b"),
            "\ud800é",
        ),
        "torch": [torch.bfloat16, torch.device("cuda", 3), torch.Size([2, 3]), frozenset({4})],
        "scalars": [np.float32(0.1), np.float64(2), np.int8(-3), np.bool_(True), np.str_(""), np.dtype("f2")],
        "arrays": [
            np.arange(6.0).reshape(2, 3).T,
            np.zeros((0, 2), "i2"),
            np.array(5),
            np.array(["a", "bc"]),
        ],
    }
    save(tmp_path, plain)
    assert repr(load(tmp_path, dict.fromkeys(plain))) == repr(plain)


_leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(max_size=9)
_trees = st.recursive(
    _leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner)
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(_trees)
def test_any_tree_of_plain_values_is_decoded_as_it_was(tree):
    assert repr(encoding.decode(encoding.encode(tree, "tree", None), None, None)) == repr(tree)


def test_tensors_of_any_dtype_and_strides_come_back_from_valid_safetensors(tmp_path):
    dtypes = [
        torch.bool,
        torch.uint16,
        torch.float8_e4m3fn,
        torch.bfloat16,
        torch.complex64,
        torch.complex128,
    ]
    tensors = [torch.arange(3).to(dtype) for dtype in dtypes]
    base = torch.randn(4, 6)
    tensors += [base.T, base[:, ::2], base[0].expand(3, 6), torch.empty(0, 3), torch.tensor(1.5)]
    tensors += [torch.randn(3, dtype=torch.complex64).conj(), nn.Parameter(base + 1)]
    path = save(tmp_path, {"tensors": tensors})
    for found, expected in zip(load(tmp_path, {"tensors": []})["tensors"], tensors, strict=True):
        assert (found.dtype, found.shape, found.tolist()) == (
            expected.dtype,
            expected.shape,
            expected.tolist(),
        )
    same(safetensors.torch.load_file(path / "rank-0.safetensors")["tensors/6"], base.T)


def test_a_bare_tensor_is_restored_in_place_and_a_grown_list_is_replaced(tmp_path):
    save(tmp_path, {"w": torch.arange(6.0).view(2, 3), "history": [torch.ones(2), torch.ones(3) * 2]})
    w, zero = torch.zeros(3, 2).T.requires_grad_(), torch.zeros(2)
    state = load(tmp_path, {"w": w, "history": [zero, zero]})
    assert state["w"] is w
    same(w.detach(), torch.arange(6.0).view(2, 3))
    same(state["history"], [torch.ones(2), torch.ones(3) * 2])


def test_models_in_lists_and_random_generators_are_restored_in_place(tmp_path):
    def make(seed):
        generators = [torch.Generator().manual_seed(seed), random.Random(seed), np.random.default_rng(seed)]
        return {"nets": {"pair": [Net(seed), Net(seed + 1)], "step": seed}, "generators": generators}

    def draws(state):
        a, b, c = state["generators"]
        return torch.rand(1, generator=a).item(), b.random(), c.random()

    saved = make(1)
    save(tmp_path, saved)
    state = load(tmp_path, make(5))
    same(weights(state["nets"]["pair"][1]), weights(Net(2)))
    assert (state["nets"]["step"], draws(state)) == (1, draws(saved))


def _deep():
    tree = []
    for _ in range(40):
        tree = [tree]
    return tree


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda: {"f": print}, "'x/f': a builtin_function_or_method"),
        (lambda: [namedtuple("Point", "a")(1)], "'x/0': a Point"),
        (lambda: np.array([{}]), "'x': a ndarray"),
        (lambda: {torch.ones(1): 1}, "'x': it has a tensor"),
        (lambda: torch.eye(2).to_sparse(), "'x': it is sparse"),
        (lambda: nn.Linear(1, 1, device="meta"), "'x/weight': it is on the meta device"),
        (lambda: nn.LazyLinear(1), "'x/weight': it belongs to a lazy module"),
        (_deep, "nested over 32 deep"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_key_before_any_file_is_made(tmp_path, value, words):
    with pytest.raises(om.Error, match=words):
        save(tmp_path / "new", {"x": value()})
    assert not (tmp_path / "new").exists()


def test_the_deepest_tree_that_can_be_saved_can_be_loaded(tmp_path):
    tree = np.ones(2)
    for _ in range(encoding.MAX_DEPTH - 1):
        tree = defaultdict(list, a=tree)
    save(tmp_path, {"x": tree})
    assert repr(load(tmp_path, {"x": None})["x"]) == repr(tree)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam", "ASGD", "Adafactor", "Adagrad", "RMSprop"])
def test_a_fresh_optimizer_with_its_parameters_in_another_order_goes_on_bit_for_bit(tmp_path, name):
    def make(seed, order):
        model, extra = Net(seed), {"momentum": 0.9} if name == "SGD" else {}
        opt = getattr(torch.optim, name)(list(model.parameters())[::order], lr=0.05 + seed, **extra)
        return {"model": model, "opt": opt, "schedule": torch.optim.lr_scheduler.MultiStepLR(opt, [1, 2])}

    def go(state):
        train(state["model"], state["opt"], 2)
        state["schedule"].step()

    saved = make(0, 1)
    go(saved)
    save(tmp_path, saved)
    state = load(tmp_path, make(1, -1))
    for each in (saved, state, saved, state):
        go(each)
    same(weights(state["model"]), weights(saved["model"]))


def test_loading_rewinds_a_used_optimizer_and_keeps_the_scripts_implementation(tmp_path):
    model = Net()
    opt = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1), foreach=False)
    train(model, opt, 1)
    expected, lr = copy.deepcopy(opt.state_dict()["state"]), opt.param_groups[0]["lr"]
    save(tmp_path, {"model": model, "opt": opt})
    train(model, opt, 2)
    lr.fill_(5)
    opt.param_groups[0]["foreach"] = None
    load(tmp_path, {"model": model, "opt": opt})
    same(opt.state_dict()["state"], expected)
    assert (opt.param_groups[0]["foreach"], opt.param_groups[0]["lr"]) == (None, torch.tensor(0.1))


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    path = save(tmp_path, {"model": Net(1)})
    assert "model/head.weight" not in safetensors.torch.load_file(path / "rank-0.safetensors")
    model = load(tmp_path, {"model": Net(2)})["model"]
    assert model.head.weight is model.embed.weight
    same(weights(model), weights(Net(1)))


def test_weights_that_differ_in_the_file_do_not_load_into_tied_ones(tmp_path):
    untied = Net()
    untied.head.weight = nn.Parameter(untied.embed.weight.detach().clone())
    save(tmp_path, {"model": untied})
    load(tmp_path, {"model": Net()})
    untied.head.weight.data += 1
    save(tmp_path, {"model": untied})
    with pytest.raises(om.CheckpointError, match="are tied here, but differ in the file"):
        load(tmp_path, {"model": Net()})


@pytest.mark.parametrize("prefix", ["module", "_orig_mod"])
@pytest.mark.parametrize("wrapped_at_save", [True, False])
def test_a_wrappers_prefix_on_either_side_makes_no_difference(tmp_path, prefix, wrapped_at_save):
    def make(model, wrapped):
        outer = nn.ModuleDict({prefix: model}) if wrapped else model
        return {"model": outer, "opt": torch.optim.Adam(model.parameters()), "ema": om.EMA(outer)}

    first, second = Net(1), Net(2)
    saved = make(first, wrapped_at_save)
    train(first, saved["opt"], 1)
    save(tmp_path, saved)
    state = load(tmp_path, make(second, not wrapped_at_save))
    same(weights(second), weights(first))
    same(state["opt"].state_dict()["state"], saved["opt"].state_dict()["state"])
    same(state["ema"].state_dict()["averages"], saved["ema"].state_dict()["averages"])


def test_one_error_lists_all_that_differs_and_nothing_changes(tmp_path):
    saved = Net(1)
    saved.old = nn.Linear(1, 1, bias=False)
    save(
        tmp_path, {"model": saved, "opt": torch.optim.SGD(saved.parameters()), "step": 3, "w": torch.ones(2)}
    )
    model = Net(2)
    model.gate, model.new = nn.Linear(5, 2).double(), nn.Linear(1, 1, bias=False)
    model.body[0].float()
    state = {
        "model": model,
        "opt": torch.optim.Adam(model.parameters()),
        "step": 0,
        "w": torch.ones(3),
        "e": 1,
    }
    before = weights(model)
    with pytest.raises(om.CheckpointError) as caught:
        load(tmp_path, state)
    for line in (
        "the state has 'e', but the file does not",
        "'model' has 'new.weight', but the file does not",
        "the file has 'old.weight', but 'model' does not",
        "'model/gate.weight' has shape (1, 5) in the file, but (2, 5) here",
        "'model/body.0.bias' is float64 in the file, but float32 here",
        "'opt' is of type SGD in the file, but Adam here",
        "'w' has shape (2,) in the file, but (3,) here",
    ):
        assert line in str(caught.value)
    same(weights(model), before)
    assert state["step"] == 0


def test_an_optimizer_over_other_parameters_is_refused(tmp_path):
    model = Net()
    save(tmp_path / "named", {"model": model, "opt": torch.optim.SGD(model.body.parameters())})
    with pytest.raises(om.CheckpointError, match=r"group 0 of 'opt' has 'model/gate\.bias'"):
        load(tmp_path / "named", {"model": model, "opt": torch.optim.SGD(model.gate.parameters())})
    opt = torch.optim.Adam(model.parameters())
    train(model, opt, 1)
    save(tmp_path / "bare", {"opt": opt})
    with pytest.raises(om.CheckpointError, match=r"#0.0 has shape \(7, 5\) in the file, but \(7, 6\) here"):
        load(tmp_path / "bare", {"opt": torch.optim.Adam(Net(width=6).parameters())})


class Holder:
    def __init__(self, value, refuses=False):
        self.value, self.refuses = value, refuses

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        if self.refuses and state["value"] != self.value:
            raise ValueError("another data set")
        self.value = state["value"]


def test_an_object_that_refuses_its_state_leaves_all_as_it_was(tmp_path):
    save(tmp_path, {"model": Net(1), "a": Holder(torch.ones(1)), "b": Holder(1), "c": Holder(1), "step": 1})
    state = {"model": Net(2), "a": Holder(torch.zeros(1)), "b": Holder(0), "c": Holder(0, True), "step": 0}
    with pytest.raises(om.CheckpointError, match=r"'c' refused its state .*another data set"):
        load(tmp_path, state)
    assert (state["a"].value, state["b"].value, state["step"]) == (0, 0, 0)
    same(weights(state["model"]), weights(Net(2)))


def test_part_of_a_checkpoint_loads_and_resume_names_the_rest(tmp_path):
    save(tmp_path, {"model": Net(1), "step": 4})
    assert load(tmp_path, {"step": 0}) == {"step": 4}
    with pytest.warns(om.CheckpointWarning, match="also holds 'model'"):
        Checkpoints().resume(world(), tmp_path, {"step": 0})


class Custom(nn.Module):
    """Has extra state, a lazy layer, and a weight that its hooks store transposed under another key."""

    def __init__(self, tag):
        super().__init__()
        self.tag, self.lazy, self.w = tag, nn.LazyLinear(2), nn.Parameter(torch.randn(2, 3))
        self.register_state_dict_post_hook(lambda _, state, *rest: state.update(t=state.pop("w").T * 1))
        self.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(w=state.pop("t").T))

    def get_extra_state(self):
        return {"tag": self.tag}

    def set_extra_state(self, state):
        self.tag = state["tag"]


def test_a_modules_hooks_extra_state_and_lazy_layers_are_honoured(tmp_path):
    saved = Custom("old")
    saved.lazy(torch.ones(4))
    save(tmp_path, {"model": saved})
    model = load(tmp_path, {"model": Custom("new")})["model"]
    assert model.tag == "old"
    same([model.w, model.lazy.weight], [saved.w, saved.lazy.weight])


def test_a_meta_model_gets_memory_and_its_optimizer_still_holds_it(tmp_path):
    saved = Net(1)
    saved_opt = torch.optim.Adam(saved.parameters())
    train(saved, saved_opt, 1)
    save(tmp_path, {"model": saved, "opt": saved_opt})
    with torch.device("meta"):
        model = Net(2)
    opt = load(tmp_path, {"opt": torch.optim.Adam(model.parameters()), "model": model})["opt"]
    train(saved, saved_opt, 1)
    train(model, opt, 1)
    same(weights(model), weights(saved))


def test_trainable_only_leaves_frozen_weights_out_of_the_model_and_the_ema(tmp_path):
    def make(seed):
        model = Net(seed)
        model.body.requires_grad_(False)
        return {"model": model, "ema": om.EMA(model)}

    path = save(tmp_path, make(1), trainable_only=True)
    assert not [key for key in safetensors.torch.load_file(path / "rank-0.safetensors") if "body" in key]
    with pytest.warns(om.CheckpointWarning, match=r"leaves out 'model/body\.0\.weight'"):
        state = load(tmp_path, make(2))
    expected = weights(Net(1)) | {key: value for key, value in weights(Net(2)).items() if "body" in key}
    same(weights(state["model"]), expected)
    same(state["ema"].state_dict()["averages"], expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda path: save(path, Net()), "the state must be a dict"),
        (lambda path: save({"a": 1}, path), "needs a path or a URL, but got dict"),
        (lambda path: save("", {}), "needs a path"),
        (lambda path: save(path, {}, keep=0), "keep must be"),
        (lambda path: save(save(path, {}), {}), "is itself a checkpoint"),
        (lambda path: save(save(path, {}) / "manifest.json", {}), "is a file"),
        (lambda path: [save(path, {"a": (Net(), 1)}), load(path, {"a": (Net(), 1)})], "cannot replace 'a/1'"),
    ],
)
def test_bad_arguments_get_one_clear_error(tmp_path, call, words):
    with pytest.raises(om.InvalidArgumentError, match=words):
        call(tmp_path)
