"""Direct preference optimization: teach a tiny Llama to prefer sorted answers to shuffled ones."""

import copy

import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import onemesh as om

PROMPT, BETA = 4, 0.5


def pair():
    prompt = torch.randint(16, (PROMPT,))
    return torch.cat([prompt, prompt.sort().values]), torch.cat([prompt, prompt[torch.randperm(PROMPT)]])


def margins(model, chosen, rejected):
    """How much likelier each chosen answer is than its rejected one, in logs."""
    ids = torch.cat([chosen, rejected])
    logs = model(ids).logits[:, PROMPT - 1 : -1].log_softmax(-1).gather(-1, ids[:, PROMPT:, None])
    better, worse = logs.sum((1, 2)).chunk(2)
    return better - worse


run = om.Run(seed=0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
policy = LlamaForCausalLM(LlamaConfig(vocab_size=16, use_cache=False, **sizes))
reference = run.model(copy.deepcopy(policy).requires_grad_(False).eval())
opt = torch.optim.AdamW(run.model(policy).parameters(), 0.003)
log = run.logger("runs/preferences")

for step, (chosen, rejected) in run.loader([pair() for _ in range(200)], 16, shuffle=True).steps(30):
    opt.zero_grad()
    gain = margins(policy, chosen, rejected) - margins(reference, chosen, rejected)
    loss = -F.logsigmoid(BETA * gain).mean()
    loss.backward()
    opt.step()
    log(step, loss=loss, margin=gain.mean())
