"""Unchanged models, trained as scripts train them. Tests and benchmarks lay them on meshes."""

import torch
import torch.nn.functional as F
import transformers as hf
from ranks import weights
from torch import nn

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}


class Block(nn.Module):
    """Attention as people write it: one projection for q, k and v, and a stored count of heads."""

    def __init__(self, width=16, heads=4):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 40), nn.GELU(), nn.Dropout(0.1), nn.Linear(40, width))

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = self.qkv(self.norm(x)).view(rows, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT).masked_fill(x.new_ones(length, length).tril() == 0, -torch.inf)
        mixed = F.dropout(scores.softmax(-1), 0.1, self.training) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(rows, length, width))
        return x + self.mlp(x)


class Handwritten(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embed, self.head = nn.Embedding(22, 16), nn.Linear(16, 22)
        self.layers = nn.ModuleList(Block(**options) for _ in range(2))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def llama(**options):
    settings = {"vocab_size": 22, "num_key_value_heads": 2, "attention_dropout": 0.1, **SIZES, **options}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**settings))


def gpt2(**options):
    sizes = {"vocab_size": 22, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 4, **options}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=22, max_position_embeddings=8, **SIZES))


def vit():
    rates = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    return hf.ViTForImageClassification(
        hf.ViTConfig(image_size=4, patch_size=2, num_labels=22, **SIZES, **rates)
    )


def t5():
    sizes = {"vocab_size": 22, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0))


def loss_of(model, ids, images):
    if isinstance(model, hf.ViTForImageClassification):
        return F.cross_entropy(model(images).logits, ids[:, 0])
    more = {"decoder_input_ids": ids[:, :5]} if isinstance(model, hf.T5ForConditionalGeneration) else {}
    output = model(ids, **more)
    return F.cross_entropy(getattr(output, "logits", output)[:, :5].mT, ids[:, 1:6])


def data():
    return torch.utils.data.TensorDataset(torch.randint(2, 22, (8, 7)), torch.randn(8, 3, 4, 4))


def train(run, make, **options):
    """Two steps, the second on one row, with dropout, microbatches and clipping. Gives what they changed."""
    model = run.model(make(), **{"shard": True, **options}).train()
    before, seen = weights(model), []
    opt = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, foreach=True)
    for batch in run.loader(data(), 7):
        opt.zero_grad()
        for part in run.microbatches(batch, 3):
            loss = run.backward(loss_of(model, *part))
        seen += [loss, nn.utils.clip_grad_norm_(model.parameters(), 0.5)]
        opt.step()
    return model, [new - old for new, old in zip(weights(model), before, strict=True)], seen


def trained(run, make, **options):
    """`train`, and then what the model generates."""
    model, *results = train(run, make, **options)
    if hasattr(model, "generate") and not isinstance(model, hf.BertForMaskedLM):
        ids = run.split(torch.arange(2, 17).view(5, 3))
        text = model.eval().generate(ids, min_new_tokens=3, max_new_tokens=3, pad_token_id=0)
        results.append(run.gather(text))
    return results


# Llama and T5 take their norms in float32.
TOLERANCES = {llama: 1e-6, gpt2: 1e-9, bert: 1e-9, vit: 1e-9, t5: 1e-6, Handwritten: 1e-9}
