"""Scripts for one device with Accelerate, Lightning, the Trainer, PEFT and TRL, in float64."""

import os
import signal
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def points(rows):
    return TensorDataset(torch.randn(rows, 6), torch.randint(3, (rows,)))


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=2), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(points(19), batch_size=5, shuffle=True)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    for epoch in range(2):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            accelerator.print(
                accelerator.num_processes, loss.item(), accelerator.gather_for_metrics(y).tolist()
            )
        (accelerator.load_state if epoch else accelerator.save_state)("accelerate")


def with_lightning():
    import lightning
    import torchmetrics

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.heat = mlp(), nn.Parameter(torch.ones(3))
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def training_step(self, batch):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]) * self.heat, batch[1]), on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.accuracy(self.net(batch[0]), batch[1])
            self.log("accuracy", self.accuracy)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    loaders = DataLoader(points(19), batch_size=5, shuffle=True), DataLoader(points(7), batch_size=4)
    for epochs in 1, 2:
        trainer = lightning.Trainer(
            max_epochs=epochs,
            precision="64-true",
            accumulate_grad_batches=2,
            gradient_clip_val=0.3,
            log_every_n_steps=1,
            logger=lightning.pytorch.loggers.CSVLogger("lightning"),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        last = "lightning/lightning_logs/version_0/checkpoints/epoch=0-step=2.ckpt"
        trainer.fit(Classifier(), *loaders, ckpt_path=last if epochs == 2 else None)
        print({name: value.item() for name, value in trainer.callback_metrics.items()})


def llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes, **settings))


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}


def train(model, folder, steps=3, callbacks=(), rows=5):
    import transformers

    texts = [{"input_ids": torch.randint(3, 32, (3 + at % 5,)).tolist()} for at in range(29)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        save_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        pad,
        texts,
        texts[:6],
        compute_metrics=lambda found: {"right": (found.predictions.argmax(2) == found.label_ids).mean()},
        callbacks=list(callbacks),
        optimizers=(torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, 0.9), None),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(transformers.trainer_utils.get_last_checkpoint(folder))
    trainer.save_model()
    for entry in trainer.state.log_history[:-1]:
        print(
            {name: value for name, value in entry.items() if "runtime" not in name and "second" not in name}
        )
    prompts = torch.randint(3, 32, (3, 2), device=model.device)
    print(model.generate(input_ids=prompts, max_new_tokens=3, do_sample=True, pad_token_id=0).tolist())


def with_the_trainer():
    train(llama(), "trainer")


def with_peft():
    import peft

    llama().save_pretrained("base")
    model = type(llama()).from_pretrained("base")
    model.gradient_checkpointing_enable()
    train(model := peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"])), "peft")
    model.merge_and_unload().save_pretrained("merged")


def counting_flops():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        train(llama(), "counted", 1, rows=12)
    print(counter.get_total_flops())


def until_killed():
    """It is killed after its first checkpoint, if KILL is set."""
    import transformers

    class Killer(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            if state.global_step == 3 and "KILL" in os.environ:
                signal.raise_signal(signal.SIGKILL)

    train(llama(), "resumed", 5, [Killer()])


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for name in sys.argv[1:]:
        torch.manual_seed(1)
        globals()[name]()
