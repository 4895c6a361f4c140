"""Prepares text with `datasets`, trains with the `Trainer`, saves, and resumes."""

import sys

import datasets
import torch
import transformers
from witness import note, see

datasets.disable_progress_bars()
transformers.utils.logging.disable_progress_bar()
with open("texts.txt", "w") as file:
    file.writelines(f"{number:08b}\n" for number in range(24))


def encode(row):
    with open("encoded", "a") as file:
        file.write("x")
    return {"input_ids": [int(digit) + 1 for digit in row["text"]]}


texts = datasets.load_dataset("text", data_files="texts.txt", split="train", cache_dir="cache")
texts = texts.map(encode, num_proc=2, remove_columns="text").map(lambda row: {"labels": row["input_ids"]})
texts = texts.filter(lambda row: sum(row["labels"]) > 8).shuffle(seed=0)
see(len(texts), texts[3])

transformers.set_seed(0)
config = transformers.GPT2Config(vocab_size=4, n_positions=8, n_embd=8, n_layer=1, n_head=1)
config.update({"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0})
for steps, resume in ((4, None), (6, True)):
    model = transformers.GPT2LMHeadModel(config).double()
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=steps,
        per_device_train_batch_size=6,
        save_steps=2,
        save_total_limit=2,
        logging_steps=1,
        report_to="tensorboard",
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=texts)
    trainer.remove_callback(transformers.ProgressCallback if resume else transformers.PrinterCallback)
    stdout, sys.stdout = sys.stdout, sys.stderr  # its logs have times
    note(trainer.train(resume).metrics)
    sys.stdout = stdout
trainer.save_model("final")
weight = transformers.GPT2LMHeadModel.from_pretrained("final").lm_head.weight
see(
    torch.equal(weight, model.lm_head.weight),
    [round(log.get("loss", 0), 4) for log in trainer.state.log_history],
)
