"""Weights in ordinary safetensors, against the safetensors and transformers libraries."""

import json
import os
import pickle

import pytest
import safetensors.torch
import torch
from ranks import thorough
from state.checkpoint.support import Net, same, save, shard, train, weights, world
from torch import nn

import onemesh as om
from onemesh.state.checkpoint import load_weights, save_weights, strict_json

INDEX = "model.safetensors.index.json"


def _loaded(model, path, **options):
    load_weights(world(), model, path, **options)
    return model


def test_the_safetensors_library_reads_ours_and_we_read_its(tmp_path):
    save_weights(world(), Net(1), tmp_path / "new" / "ours.safetensors")
    model = Net(2)
    safetensors.torch.load_model(model, tmp_path / "new" / "ours.safetensors")
    same(weights(model), weights(Net(1)))
    safetensors.torch.save_model(Net(3), tmp_path / "theirs.safetensors")
    same(weights(_loaded(model, tmp_path / "theirs.safetensors")), weights(Net(3)))


def test_tied_weights_load_into_an_untied_model(tmp_path):
    save_weights(world(), Net(1), tmp_path, max_file_size=300)
    model = Net(2)
    model.head.weight = nn.Parameter(torch.zeros(7, 5).double())
    same(weights(_loaded(model, tmp_path)), weights(Net(1)))


def test_a_sharded_model_writes_a_folder_that_loads_into_a_sharded_meta_model_which_trains(tmp_path):
    def trained(model):
        train(model, torch.optim.SGD(model.parameters(), 0.1), 2)
        return weights(model)

    def main():
        save_weights(world(), shard(Net(1)), tmp_path, max_file_size=500)
        with torch.device("meta"):
            empty = Net(2)
        used = shard(Net(2))
        used(torch.arange(3))
        return [trained(_loaded(model, tmp_path)) for model in (shard(empty), used)]

    torch.testing.assert_close(om.launch(main, 3)[2], [trained(Net(1))] * 2, rtol=1e-12, atol=1e-14)
    places = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    assert len(set(places.values())) > 2
    for key, name in places.items():
        same(safetensors.torch.load_file(tmp_path / name)[key], weights(Net(1))[key])


def test_a_meta_tensor_that_the_file_cannot_fill_is_refused(tmp_path):
    save_weights(world(), Net(), tmp_path)
    with torch.device("meta"):
        model = Net()
        model.register_buffer("table", torch.ones(2), persistent=False)
    with pytest.raises(om.CheckpointError, match="'table' would stay on the meta device"):
        _loaded(model, tmp_path)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
def test_keys_with_a_wrappers_prefix_load(tmp_path, prefix):
    safetensors.torch.save_file(
        {prefix + k: v for k, v in weights(Net(1)).items()}, tmp_path / "w.safetensors"
    )
    same(weights(_loaded(Net(2), tmp_path)), weights(Net(1)))


def test_a_compiled_model_is_written_under_its_own_keys(tmp_path):
    save_weights(
        world(), torch.compile(nn.ModuleDict({"module": nn.Linear(1, 1)}), backend="eager"), tmp_path
    )
    assert set(safetensors.torch.load_file(tmp_path / "model.safetensors")) == {
        "module.weight",
        "module.bias",
    }


def test_one_error_lists_all_that_differs_and_nothing_changes(tmp_path):
    stored = weights(Net(1)) | {
        "old": torch.ones(1),
        "shift": torch.ones(5),
        "gate.bias": torch.ones(2).double(),
    }
    stored["head.weight"] += 1
    del stored["body.0.bias"]
    safetensors.torch.save_file(stored, tmp_path / "w.safetensors")
    model = Net(2)
    with pytest.raises(om.CheckpointError) as caught:
        _loaded(model, tmp_path)
    for line in (
        "the model has 'body.0.bias', but the file does not",
        "the file has 'old', but the model does not",
        "'shift' is float32 in the file, but float64 here",
        "'gate.bias' has shape (2,) in the file, but (1,) here",
        "'head.weight' and 'embed.weight' are tied here, but differ",
        "`cast=True`",
    ):
        assert line in str(caught.value)
    same(weights(model), weights(Net(2)))


def test_strict_false_and_cast_load_what_fits_and_return_the_rest(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1, 2).bfloat16(), "x": torch.ones(1)}, tmp_path / "w")
    model = nn.Linear(2, 1)
    assert load_weights(world(), model, tmp_path / "w", strict=False, cast=True) == (["bias"], ["x"])
    same(model.weight.data, torch.ones(1, 2))
    with pytest.raises(om.CheckpointError, match="does not fit"):  # nothing at all would be loaded
        _loaded(Net(), tmp_path / "w", strict=False)


def test_trainable_only_weights_load_strictly_over_their_base(tmp_path):
    model = Net(1)
    model.body.requires_grad_(False)
    save_weights(world(), model, tmp_path, trainable_only=True)
    expected = weights(Net(1)) | {key: value for key, value in weights(Net(2)).items() if "body" in key}
    with pytest.warns(om.CheckpointWarning, match=r"leaves out 'body\.0\.weight'"):
        same(weights(_loaded(Net(2), tmp_path)), expected)
    same(weights(_loaded(Net(1), tmp_path)), weights(Net(1)))


def _index(path, places):
    (path / "model.safetensors").rename(path / "part.safetensors")
    (path / INDEX).write_text(json.dumps({"weight_map": places}))


def _replace(path, work):
    for each in path.iterdir():
        each.unlink()
    work()


BAD = {
    "Git LFS pointer": lambda p: (p / "model.safetensors").write_text("version https://git-lfs.github.com/s"),
    "is a pickle": lambda p: torch.save({}, p / "model.safetensors"),
    "a pickle, as": lambda p: (p / "model.safetensors").write_bytes(pickle.dumps({"a": 1})),
    "only the pickle": lambda p: _replace(p, lambda: torch.save({}, p / "pytorch_model.bin")),
    "cut short": lambda p: os.truncate(p / "model.safetensors", 1500),
    "no safetensors file:": lambda p: os.truncate(p / "model.safetensors", 0),
    "points outside its folder": lambda p: _index(p, {"shift": "../part.safetensors"}),
    "gone.safetensors is missing": lambda p: _index(p, {"shift": "gone.safetensors"}),
    "lists weights that are not there": lambda p: _index(p, {"other": "part.safetensors"}),
    "no 'weight_map'": lambda p: _index(p, None),
    "holds a checkpoint": lambda p: _replace(p, lambda: save(p, {})),
    "several sets": lambda p: _replace(p, lambda: [(p / f"{n}.safetensors").touch() for n in "ab"]),
    "holds no safetensors file": lambda p: _replace(p, lambda: None),
    "does not exist": lambda p: _replace(p, p.rmdir),
}


@pytest.mark.parametrize("words", BAD)
def test_what_is_no_set_of_weights_gets_one_clear_error(tmp_path, words):
    save_weights(world(), Net(), tmp_path)
    BAD[words](tmp_path)
    with pytest.raises(om.Error, match=words):
        _loaded(Net(), tmp_path)


def _header(path, text, size=None):
    with open(path / "model.safetensors", "wb") as file:
        file.write((size or len(text)).to_bytes(8, "little") + text)
        file.truncate(8 + (size or len(text)))


def _note(path, text):
    _header(path, json.dumps({"__metadata__": {"onemesh": text}}).encode())


def _sparse(path, size):
    path.touch()
    os.truncate(path, size)


PAST_A_LIMIT = {
    "index.json has 134217729 bytes, over the limit": lambda p: _sparse(p / INDEX, (128 << 20) + 1),
    "index.json has more values than the limit": lambda p: (p / INDEX).write_text("[" + "[]," * 10**6),
    "index.json is nested deeper than the limit of 16": lambda p: (p / INDEX).write_text("[" * 17),
    "where a file's name belongs": lambda p: (p / INDEX).write_text('{"weight_map": {"a": ["b"]}}'),
    "header has 100000001 bytes, over the limit": lambda p: _header(p, b"{", 10**8 + 1),
    "header has more values than the limit": lambda p: _header(p, b"[" + b"0," * 2 * 10**6),
    "header is nested deeper than the limit of 16": lambda p: _header(p, b"[" * 10**5),
    "safetensors is nested deeper": lambda p: _note(p, "[" * 10**5),
    "not a valid file of weights": lambda p: _note(p, '{"tied": {"a": []}, "left_out": []}'),
}


@pytest.mark.parametrize("words", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_by_name(tmp_path, words):
    PAST_A_LIMIT[words](tmp_path)
    with pytest.raises(om.CheckpointError, match=words):
        _loaded(Net(), tmp_path)


def test_marks_in_texts_count_towards_no_limit():
    document = ['\\",[{' * 100_000, {"a": [1, 2]}]
    data = json.dumps(document).encode()
    assert strict_json.parse("it", data, strict_json.Limits(0, 3, 5)) == document
    for limits in ((0, 2, 5), (0, 3, 4)):
        with pytest.raises(om.CheckpointError, match="than the limit"):
            strict_json.parse("it", data, strict_json.Limits(*limits))


def test_weights_with_nan_in_one_ranks_shard_replace_no_others(tmp_path):
    def main():
        model = shard(Net(1))
        for name in ("one.safetensors", "hub"):
            save_weights(world(), model, tmp_path / name)
        if world().rank:
            model.embed.weight.data.to_local()[0, 0] = torch.nan
        for name in ("one.safetensors", "hub"):
            with pytest.raises(om.CheckpointError, match=r"would replace .* hold NaN: 'embed\.weight'"):
                save_weights(world(), model, tmp_path / name)
            same(weights(_loaded(Net(2), tmp_path / name)), weights(Net(1)))
        save_weights(world(), model, tmp_path / "other")

    om.launch(main, 2)
    assert _loaded(Net(), tmp_path / "other").embed.weight.isnan().sum() == 1


def test_weights_that_we_did_not_write_are_neither_deleted_nor_left_to_hide_ours(tmp_path):
    safetensors.torch.save_model(Net(1), tmp_path / "model.safetensors")
    with pytest.raises(om.CheckpointError, match="would hide the new weights"):
        save_weights(world(), Net(2), tmp_path, max_file_size=500)
    theirs = (tmp_path / "model.safetensors").rename(tmp_path / "model-00001-of-00001.safetensors")
    save_weights(world(), Net(2), tmp_path, max_file_size=500)
    same(weights(_loaded(Net(3), theirs)), weights(Net(1)))
    with pytest.raises(om.InvalidArgumentError, match="named like a pickle"):
        save_weights(world(), Net(), tmp_path / "model.pt")


@thorough
def test_distilgpt2_sharded_over_3_ranks_gives_the_logits_of_transformers_and_is_read_back(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoModelForCausalLM, GPT2Model

    source = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    tokens, config = torch.tensor([[464, 2068, 7586, 21831, 18045]]), AutoConfig.from_pretrained(source)

    @torch.no_grad()
    def main():
        run = om.Run(device="cpu")
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config).eval()
        run.load_weights(run.model(model, shard=True), source)
        assert len(model.lm_head.weight.to_local()) < config.vocab_size / 2.9
        logits = model(tokens).logits
        run.save_weights(model, tmp_path, max_file_size=200 * 10**6)
        return logits

    @torch.no_grad()
    def reference():
        theirs = AutoModelForCausalLM.from_pretrained(source)
        ours, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert ours.config.architectures == ["GPT2LMHeadModel"]
        same(ours.state_dict(), theirs.state_dict())
        with torch.device("meta"):
            backbone = GPT2Model(config)
        same(_loaded(backbone, tmp_path).state_dict(), theirs.transformer.state_dict())
        return theirs(tokens).logits

    logits = om.launch(main, 3)
    torch.testing.assert_close(logits, om.launch(reference, 1) * 3, rtol=1e-6, atol=1e-5)
    for each in tmp_path.glob("*.safetensors"):
        each.unlink()


def test_a_loras_adapters_are_saved_alone_and_no_config_misdescribes_it(tmp_path):
    def main():
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(vocab_size=5, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        first, second = (
            get_peft_model(GPT2LMHeadModel(config), LoraConfig(fan_in_fan_out=True)) for _ in "12"
        )
        save_weights(world(), first, tmp_path / "full")
        save_weights(world(), first, tmp_path / "lora.safetensors", trainable_only=True)
        with pytest.warns(om.CheckpointWarning, match="load the same base first"):
            return weights(first), weights(second), weights(_loaded(second, tmp_path / "lora.safetensors"))

    first, second, loaded = om.launch(main, 1)[0]
    same(loaded, {key: (first if "lora" in key else second)[key] for key in first})
    assert not (tmp_path / "full" / "config.json").exists()


def test_an_adapter_of_another_scale_is_refused_and_a_loggers_config_outlives_a_models(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}

    def lora(**options):
        return get_peft_model(
            LlamaForCausalLM(LlamaConfig(vocab_size=9, **sizes)), LoraConfig(r=2, **options)
        )

    with om.Run(device="cpu") as run:
        run.save_adapter(model := lora(lora_alpha=32), tmp_path)
        with pytest.raises(om.CheckpointError, match=r"lora_alpha is 32 in adapter_config\.json, but 8 here"):
            run.load_weights(lora(), tmp_path)
        run.load_weights(lora(lora_alpha=32), tmp_path)
        run.load_weights(lora(), tmp_path / "adapter_model.safetensors")
        next(each for each in model.parameters() if each.requires_grad).data.fill_(torch.nan)
        with pytest.raises(om.CheckpointError, match="hold NaN"):
            run.save_adapter(model, tmp_path)
        (tmp_path / "adapter_config.json").write_text("[" * 17)
        with pytest.raises(om.CheckpointError, match=r"adapter_config\.json is nested deeper"):
            run.load_weights(lora(), tmp_path)
        run.logger(out := tmp_path / "out", config={"rate": 1})
        for _ in range(2):
            run.save_weights(lora().unload(), out)
    assert [json.loads(path.read_text()) for path in out.glob("config.*.json")] == [{"rate": 1}]
    assert json.loads((out / "config.json").read_text())["model_type"] == "llama"
