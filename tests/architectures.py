"""Hugging Face architectures, unchanged and small, with all their dropout on, trained on padded rows."""

import functools

import torch
import transformers as hf
from programs import on_world

# Heads, experts and most sizes are 4, as a rank's rows are.
ROWS, BATCH, LENGTH = 14, 12, 8
NAMES_BY_SIZE = {
    1: "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
    2: "num_hidden_layers n_layer num_layers n_layers num_decoder_layers encoder_layers decoder_layers "
    "num_experts_per_tok patch_size",
    4: "num_attention_heads n_head num_heads n_heads num_key_value_heads encoder_attention_heads head_dim "
    "decoder_attention_heads d_kv rotary_dim num_experts num_local_experts image_size",
    8: "intermediate_size d_ff ffn_dim d_inner hidden_dim moe_intermediate_size",
    16: "hidden_size d_model n_embd dim embedding_size emb_dim encoder_ffn_dim decoder_ffn_dim "
    "word_embed_proj_dim projection_dim max_position_embeddings",
    24: "vocab_size",
    False: "use_cache",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
EXPERTS = {"output_router_logits": True, "experts_implementation": "eager"}
PYRAMID = {"image_size": 8, "depths": [1, 1], "hidden_sizes": [4, 8]}
MODELS = {
    hf.AutoModelForCausalLM: {
        **{name: {} for name in ("gpt2", "qwen3", "phi", "gpt_neox", "gptj")},
        "llama": {"num_key_value_heads": 2},
        "mistral": {"sliding_window": 3},
        "gemma2": {"sliding_window": 5},  # in float64 it makes NaN of a window that is all padding
        **{name: {} for name in ("opt", "bloom", "falcon", "starcoder2", "olmo2", "xglm")},
        "mixtral": {**EXPERTS, "router_jitter_noise": 0.1},
        "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 8},
        **dict.fromkeys(("qwen3_moe", "olmoe", "granitemoe", "gpt_oss"), EXPERTS),
        "mamba": {"state_size": 4},
        "jamba": {**EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    },
    hf.AutoModelForMaskedLM: {
        **{name: {} for name in ("bert", "roberta", "distilbert", "albert", "electra", "mpnet", "roformer")},
        "deberta-v2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        "modernbert": {},
    },
    hf.AutoModelForSequenceClassification: {"xlnet": {"d_head": 4}, "fnet": {}},
    hf.AutoModelForSeq2SeqLM: {
        **{name: {} for name in ("t5", "bart", "pegasus", "m2m_100")},
        "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    },
    hf.AutoModelForImageClassification: {
        **{name: {} for name in ("vit", "beit", "dinov2")},
        "swin": {"image_size": 8, "embed_dim": 8, "depths": [2], "num_heads": [4], "window_size": 2},
        "convnext": {**PYRAMID, "num_stages": 2},
        "resnet": {**PYRAMID, "embedding_size": 4},
    },
    hf.AutoModelForPreTraining: {
        "vit_mae": {
            "decoder_hidden_size": 16,
            "decoder_num_attention_heads": 4,
            "decoder_num_hidden_layers": 1,
        },
    },
}


def configured(name, options):
    defaults = hf.AutoConfig.for_model(name).to_dict()
    small = {key: value for key, value in SIZES.items() if key in defaults or key.endswith("token_id")}
    rates = {key: 0.2 for key, value in defaults.items() if "drop" in key and type(value) in (int, float)}
    return hf.AutoConfig.for_model(name, **small | rates | options)


KINDS = {name: kind for kind, models in MODELS.items() for name in models}


def samples(kind, config):
    for row in range(ROWS):
        if size := getattr(config, "image_size", None):
            sample = {"pixel_values": torch.randn(3, size, size)}
        else:
            mask = torch.arange(LENGTH) < LENGTH - row % 5
            ids = torch.randint(2, 24, (LENGTH,)).where(mask, 1)
            sample = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
        yield sample | ({"labels": row % 2} if "Classification" in kind.__name__ else {})


def packed(rows):
    """End to end, with positions that start again. Models that know no packing see one long row."""
    texts = [row["input_ids"][row["attention_mask"].bool()] for row in rows]
    ids, positions = torch.cat(texts)[None], torch.cat([torch.arange(len(text)) for text in texts])[None]
    return {"input_ids": ids, "labels": ids.where(positions > 0, -100), "position_ids": positions}


def train(name, run, collate=None, **options):
    """Two steps, the second on fewer rows than three ranks."""
    kind, config = KINDS[name], configured(name, MODELS[KINDS[name]][name])
    model = run.model(kind.from_config(config).double(), **options).train()
    opt, rows = torch.optim.SGD(model.parameters(), 0.1), list(samples(kind, config))
    for batch in run.loader(rows[:3], 2, collate_fn=collate) if collate else run.loader(rows, BATCH):
        opt.zero_grad()
        model(**batch).loss.backward()
        opt.step()
    return model


def outcomes(n, names, mesh=None, **options):
    hf.logging.set_verbosity_error()
    for name in names:
        KINDS[name]._model_mapping[type(hf.AutoConfig.for_model(name))]  # imports it before the forks
    trainers = [functools.partial(train, name, **options) for name in names]
    return dict(zip(names, on_world(n, trainers, mesh=mesh), strict=True))
