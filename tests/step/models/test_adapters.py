"""LoRA on a base that is built on `meta` and loaded into shards, and the files of transformers and PEFT."""

import functools

import peft
import pytest
import torch
import transformers as hf
from ranks import distance, error_of, float64, whole
from safetensors.torch import load_file
from transformer_zoo import SIZES, llama

import onemesh as om

IDS = torch.arange(2, 22).view(4, 5)


def lora(base, **options):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options))


def mixtral():
    return hf.MixtralForCausalLM(
        hf.MixtralConfig(vocab_size=22, num_key_value_heads=2, num_local_experts=3, **SIZES)
    )


def vit():
    return hf.ViTModel(hf.ViTConfig(image_size=4, patch_size=2, **SIZES))


def nomic():
    return hf.NomicBertModel(hf.NomicBertConfig(vocab_size=22, **SIZES))


# In the files, Mixtral's experts lie apart, ViT's layers have other names, and NomicBERT's q, k, v are one.
RENAMED = mixtral, vit, nomic
ORDERS = "before", "after", "dora after"


def _tune(run, folder, order):
    with torch.device("meta"):
        model = llama(attention_dropout=0.0)
        model = lora(model, modules_to_save=["lm_head"]) if order == "before" else model
    run.load_weights(run.model(model, shard=True), folder / "llama")
    if order != "before":
        model = run.model(lora(model, modules_to_save=["lm_head"], use_dora="dora" in order), shard=True)
    with torch.no_grad():
        first = model(IDS).logits
    opt = torch.optim.SGD(model.parameters(), 0.5)
    for _, ids in run.loader(IDS, 3).steps(3):
        opt.zero_grad()
        model(ids).logits.square().mean().backward()
        opt.step()
    run.save_adapter(model, adapter := folder / f"{order} on {run.world_size}")
    with torch.no_grad():
        last = model(IDS).logits
        for parameter in model.parameters():
            parameter.mul_(not parameter.requires_grad)
        run.load_weights(model, adapter)
        assert torch.equal(model(IDS).logits, last)
    return first, last


def _main(folder):
    with float64(), om.Run(device="cpu", mesh="tensor=2") as run:
        results = {order: _tune(run, folder, order) for order in ORDERS}
        for make in RENAMED:
            with torch.device("meta"):
                model = make()
            run.load_weights(run.model(model, shard=True), folder / make.__name__)
            results[make] = {key: whole(value) for key, value in model.state_dict().items()}
        if run.world_size > 1:
            for model in run.model(llama(), shard=True), run.model(lora(llama()), shard=True):
                assert "run.save_weights" in error_of(functools.partial(model.save_pretrained, folder / "no"))
        return results


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    with float64():
        models = {make: make().eval() for make in (llama, *RENAMED)}
    for make, model in models.items():
        model.save_pretrained(folder / make.__name__)
    return (
        folder,
        models,
        functools.cache(lambda n: om.launch(_main, n, folder)[-1] if n > 1 else _main(folder)),
    )


@pytest.mark.parametrize("order", ORDERS)
def test_an_adapter_starts_as_its_base_trains_as_on_one_rank_and_is_read_by_peft(files, order):
    folder, models, on = files
    first, last = on(4)[order]
    assert distance(first, models[llama](IDS).logits) < 1e-6 < distance(last, first)
    assert distance(last, on(1)[order][1]) < 1e-6
    with float64():
        base = hf.LlamaForCausalLM.from_pretrained(folder / "llama")
        assert (
            distance(peft.PeftModel.from_pretrained(base, folder / f"{order} on 4")(IDS).logits, last) < 1e-6
        )


@pytest.mark.parametrize("make", RENAMED)
def test_keys_that_transformers_renames_or_fuses_are_loaded(files, make):
    folder, models, on = files
    expected = models[make].state_dict()
    assert load_file(folder / make.__name__ / "model.safetensors").keys() != expected.keys()
    torch.testing.assert_close(on(4)[make], dict(expected), rtol=0, atol=0)


def test_what_cannot_be_done_is_named(tmp_path):
    with om.Run(device="cpu") as run:
        assert "takes a PEFT model" in error_of(lambda: run.save_adapter(llama(), tmp_path))
        (tmp_path / "file").touch()
        assert "is a file" in error_of(lambda: run.save_adapter(lora(llama()), tmp_path / "file"))
        with torch.device("meta"):
            models = peft.get_peft_model(llama(), peft.IA3Config()), lora(llama(), use_dora=True)
        for model in models:
            assert "add it after `run.model(base)`" in error_of(lambda model=model: run.model(model))
