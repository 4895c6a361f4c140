"""Fine-tune a Hugging Face language model on a text file.

    onemesh run -n 2 finetune.py book.txt --out tuned --shard
    onemesh run -n 4 --mesh tensor=2 finetune.py book.txt --lora 8 --pack

Stop it at any time, and start it again on any number of ranks and any mesh: it goes on from its last
checkpoint. At the end, `AutoModelForCausalLM.from_pretrained("tuned/model")` loads the averaged weights. With
`--lora`, `PeftModel.from_pretrained(base, "tuned/adapter")` does.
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
parser.add_argument("--batch-size", type=int, default=16, help="rows per step, over all ranks")
parser.add_argument("--microbatch", type=int, default=4, help="rows that one rank works on at a time")
parser.add_argument("--length", type=int, default=128, help="tokens at which a paragraph is cut in two")
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--precision", default="fp32")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--shard", action="store_true", help="a mesh with `replicate` or `tensor` implies it")
parser.add_argument("--lora", type=int, nargs="?", const=8, metavar="RANK", help="train only an adapter")
parser.add_argument("--pack", action="store_true", help="put as many paragraphs in a row as fit")
args = parser.parse_args()

run = om.Run(seed=args.seed, precision=args.precision)
with run.main_first():  # rank 0 downloads, the others then read its cache
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
if args.lora:
    from peft import LoraConfig, get_peft_model

    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # as GPT-2's layers are
    model = get_peft_model(
        model, LoraConfig(r=args.lora, target_modules="all-linear", fan_in_fan_out=transposed)
    )

paragraphs = re.split(r"\s*\n\s*\n\s*", args.text.read_text(encoding="utf-8-sig").strip())
tokens = [
    torch.tensor([*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id]) for text in paragraphs
]
texts = [text for paragraph in tokens for text in paragraph.split(args.length) if len(text) > 1]
om.enforce_ge(len(texts), 10, f"{args.text} has too few paragraphs")


def rows_of(texts):
    """For each row, the texts in it."""
    rows = []
    for text in texts:
        if not (args.pack and rows and sum(map(len, rows[-1])) + len(text) <= args.length):
            rows.append([])
        rows[-1].append(text)
    return rows


def collate(rows):
    """Inputs, positions and labels. Where the positions start again, transformers lets no attention cross."""

    def padded(take, value=0):  # at the end, where a causal model never looks
        return pad_sequence([torch.cat([take(text) for text in row]) for row in rows], True, value)

    return padded(lambda t: t[:-1]), padded(lambda t: torch.arange(len(t) - 1)), padded(lambda t: t[1:], -100)


def token_mean(inputs, positions, labels):
    logits = model(input_ids=inputs, position_ids=positions if args.pack else None).logits
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@torch.no_grad()
def perplexity():
    model.eval()
    total = count = 0
    for inputs, positions, labels in held_out:
        tokens = (labels != -100).sum()
        total, count = total + token_mean(inputs, positions, labels) * tokens, count + tokens
    model.train()
    return (total / count).exp().item()


has_mesh = run.mesh is not None and run.mesh["shard"].size() < run.world_size
model = run.model(model, shard=args.shard or has_mesh)
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3 if args.lora else 1e-4)
schedule = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.1, total_iters=args.steps)
ema = om.EMA(model, decay=0.99, warmup=True)
held_out = run.loader(rows_of(texts[::10]), args.microbatch, collate_fn=collate)
data = run.loader(
    rows_of(t for n, t in enumerate(texts) if n % 10), args.batch_size, shuffle=True, collate_fn=collate
)
state = {"model": model, "opt": opt, "schedule": schedule, "ema": ema, "data": data}
if not run.resume(args.out / "checkpoints", state):
    run.print(f"held-out perplexity before: {perplexity():.3f}")

model.train()
for step, batch in data.steps(args.steps):
    opt.zero_grad()
    for part in run.microbatches(batch, args.microbatch):
        loss = run.backward(token_mean(*part))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    schedule.step()
    ema.update()
    run.print(f"step {step + 1}: loss {loss.item():.5f}")
    stopping = run.should_stop()
    if stopping or (step + 1) % args.save_every == 0:
        run.save(args.out / "checkpoints", state, keep=2, trainable_only=bool(args.lora))
    if stopping:
        raise SystemExit

with ema.applied():
    run.print(f"held-out perplexity after: {perplexity():.3f}")
    if args.lora:
        run.save_adapter(model, args.out / "adapter")
    else:
        run.save_weights(model, args.out / "model")
if run.is_main and not args.lora:
    model.config.use_cache = True
    model.config.save_pretrained(args.out / "model")
    tokenizer.save_pretrained(args.out / "model")
