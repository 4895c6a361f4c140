"""A Llama of 8B under `Trainer`, written for one device."""

import torch
import transformers as hf

sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=128256, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(128256, (4096, 4096))]
arguments = hf.TrainingArguments("out", per_device_train_batch_size=8, bf16=True, report_to=[])
hf.Trainer(model, arguments, train_dataset=rows).train()
