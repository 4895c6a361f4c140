"""`scaled.py NAME` trains on as many rows for each GPU, however many GPUs there are."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import onemesh as om

ROWS = 4
SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}


class Texts:
    def __len__(self):
        return 1 << 20

    def __getitem__(self, at):
        return torch.randint(1, 512, (256 - 50 * (at % ROWS),))


def pad(texts):
    ids = pad_sequence(texts, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


class Images(Texts):
    def __getitem__(self, at):
        return torch.rand(3, 64, 64), at % 10


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**SIZES, attention_dropout=0.1))
    return model, Texts(), pad, lambda batch: model(**batch).loss


def experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    model = MixtralForCausalLM(MixtralConfig(**SIZES, num_local_experts=4, output_router_logits=True))
    return model, Texts(), pad, lambda batch: model(**batch).loss


def images():
    layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))
    return model, Images(), None, lambda batch: F.cross_entropy(model(batch[0]), batch[1])


def generator():
    layers = nn.Unflatten(1, (64, 16, 16)), nn.BatchNorm2d(64), nn.ReLU(), nn.ConvTranspose2d(64, 3, 4, 4)
    model = nn.Sequential(nn.Linear(128, 64 * 16 * 16), *layers)

    def loss(batch):
        x, _ = batch
        return F.mse_loss(model(torch.randn(len(x), 128, device=x.device)), x)

    return model, Images(), None, loss


if __name__ == "__main__":
    run = om.Run(precision="bf16")
    name, in_parts, _ = sys.argv[1].partition("_in_parts")
    model, data, collate, loss = globals()[name]()
    opt = torch.optim.SGD(run.model(model).parameters())
    for batch in run.loader(data, ROWS * run.world_size, collate_fn=collate):
        opt.zero_grad()
        for part in run.microbatches(batch, parts=2) if in_parts else [batch]:
            run.backward(loss(part))
        opt.step()
