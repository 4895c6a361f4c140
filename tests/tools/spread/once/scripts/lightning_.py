"""Trains with Lightning, saves, resumes, and stops by the clock."""

import contextlib
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from witness import note, see


class Net(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, 1).double()

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


torch.manual_seed(0)
loader = torch.utils.data.DataLoader(torch.randn(12, 3).double(), 6)
for epochs, resume in ((2, None), (3, "last")):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        logger=[CSVLogger("csv"), TensorBoardLogger("board")],
        callbacks=ModelCheckpoint("saved", monitor="loss", save_last=True),
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    trainer.fit(Net(3), loader, ckpt_path=resume)
see(Net.load_from_checkpoint("saved/last.ckpt").layer.weight.detach().round(decimals=9), trainer.global_step)

trainer = lightning.Trainer(max_time={"seconds": 0.3}, logger=False, enable_checkpointing=False)
with contextlib.redirect_stdout(sys.stderr):  # its bar shows how far it came
    trainer.fit(Net(3), loader)
note(trainer.global_step)
