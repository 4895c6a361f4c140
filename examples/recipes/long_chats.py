"""Fine-tune on chats that are too long for one GPU. Only the answers count for the loss.

    onemesh run -n 8 --mesh context=4 long_chats.py --model Qwen/Qwen2.5-7B-Instruct --chats chats.jsonl

Each line of the file has `messages`, each with a `role` and its `content`. With no arguments, a tiny
Llama learns to answer in capitals.
"""

import argparse
import json
import random

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import onemesh as om

parser = argparse.ArgumentParser()
parser.add_argument("--model", help="a Hugging Face model with a chat template")
parser.add_argument("--chats", type=argparse.FileType(encoding="utf-8-sig"))
parser.add_argument("--batch-size", type=int, default=2, help="chats per step, over all ranks")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

run = om.Run(seed=0, precision="bf16" if args.model else "fp32")
if args.model:
    with run.main_first():
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
else:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, use_cache=False, **sizes))


def tokens(messages, prompts=False):
    """Those of a chat so far; if it `prompts`, up to where the answer begins."""
    if args.model:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=prompts, return_dict=False)
    return list("".join(f"{message['content']}\n" for message in messages).encode())


def encoded(messages):
    ids = torch.tensor(tokens(messages))
    labels = torch.full_like(ids, -100)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            answer = slice(len(tokens(messages[:turn], prompts=True)), len(tokens(messages[: turn + 1])))
            labels[answer] = ids[answer]
    return ids, labels


def made_up():
    for word in random.choices(["north", "south", "east", "west"], k=random.randint(6, 12)):
        yield from ({"role": "user", "content": word}, {"role": "assistant", "content": word.upper()})


def collate(rows):
    """Padding comes last, where a causal model never looks. So it needs no mask, and stays fused."""
    ids, labels = zip(*rows, strict=True)
    return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100)}


chats = [json.loads(line)["messages"] for line in args.chats or () if line.strip()]
rows = [encoded(chat) for chat in chats or [list(made_up()) for _ in range(16)]]
run.model(model, shard=True, recompute=True).train()
opt = torch.optim.AdamW(model.parameters(), 1e-5 if args.model else 0.01)
log = run.logger("runs/long_chats")

for step, batch in run.loader(rows, args.batch_size, shuffle=True, collate_fn=collate).steps(args.steps):
    opt.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    opt.step()
    log(step, loss=loss)
