"""Fine-tune a Hugging Face language model on a text file.

    onemesh run -n 2 finetune.py book.txt --out tuned --shard

Stop it at any time, and start it again on any number of ranks: it goes on from its last checkpoint.
At the end, `AutoModelForCausalLM.from_pretrained("tuned/model")` loads the averaged weights.
"""

import argparse
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import onemesh as om

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path, help="UTF-8 text, with empty lines between paragraphs")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--out", type=Path, default=Path("tuned"))
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=16, help="paragraphs per step, over all ranks")
parser.add_argument("--microbatch", type=int, default=4, help="paragraphs that one rank works on at a time")
parser.add_argument("--length", type=int, default=128, help="tokens at which a paragraph is cut in two")
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--precision", default="fp32")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--shard", action="store_true")
args = parser.parse_args()

run = om.Run(seed=args.seed, precision=args.precision)
with run.main_first():  # rank 0 downloads, the others then read its cache
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)

paragraphs = re.split(r"\s*\n\s*\n\s*", args.text.read_text(encoding="utf-8-sig").strip())
tokens = [
    torch.tensor([*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id]) for text in paragraphs
]
rows = [row for paragraph in tokens for row in paragraph.split(args.length) if len(row) > 1]
om.enforce_ge(len(rows), 10, f"{args.text} has too few paragraphs")


def collate(rows):
    """Inputs and labels. Padding comes last, where a causal model never looks."""
    return pad_sequence([r[:-1] for r in rows], True), pad_sequence([r[1:] for r in rows], True, -100)


def token_mean(inputs, labels):
    return F.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten()), (labels != -100).sum()


@torch.no_grad()
def perplexity():
    model.eval()
    total = count = 0
    for batch in held_out:
        loss, tokens = token_mean(*batch)
        total, count = total + run.sum(loss * tokens), count + run.sum(tokens)
    model.train()
    return (total / count).exp().item()


model = run.model(model, shard=args.shard)
opt = torch.optim.AdamW(model.parameters(), lr=1e-4)
schedule = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.1, total_iters=args.steps)
ema = om.EMA(model, decay=0.99, warmup=True)
held_out = run.loader(rows[::10], args.microbatch, collate_fn=collate)
data = run.loader(
    [r for n, r in enumerate(rows) if n % 10], args.batch_size, shuffle=True, collate_fn=collate
)
state = {"model": model, "opt": opt, "schedule": schedule, "ema": ema, "data": data}
if not run.resume(args.out / "checkpoints", state):
    run.print(f"held-out perplexity before: {perplexity():.3f}")

model.train()
for step, batch in data.steps(args.steps):
    opt.zero_grad()
    for part in run.microbatches(batch, args.microbatch):
        loss = run.backward(*token_mean(*part))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    schedule.step()
    ema.update()
    run.print(f"step {step + 1}: loss {loss.item():.5f}")
    stopping = run.should_stop()
    if stopping or (step + 1) % args.save_every == 0:
        run.save(args.out / "checkpoints", state, keep=2)
    if stopping:
        raise SystemExit

with ema.applied():
    run.print(f"held-out perplexity after: {perplexity():.3f}")
    run.save_weights(model, args.out / "model")
if run.is_main:
    model.config.use_cache = True
    model.config.save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")
