"""A user's own LightningModule, which knows nothing of ldata. As a script: `stock.py DATA OUT` on two ranks."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

import ldata
from tests.support import contents, toy_module


class Recorder(pl.LightningModule):
    def __init__(self, estimates_steps=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.estimates_steps = estimates_steps
        self.trained, self.validated = [], []

    def training_step(self, batch, batch_idx):
        self.trained.append((batch_idx, contents(batch)))
        return (self.weight - batch["row_ids"][0]) ** 2  # each step pulls towards its own row, so order matters

    def validation_step(self, batch, batch_idx):
        self.validated += contents(batch)

    def configure_optimizers(self):
        if self.estimates_steps:  # makes Lightning build the loader before it restores its counters
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.05)


if __name__ == "__main__":
    data = toy_module(sys.argv[1], sampler=ldata.ShuffleSampler(5), split=ldata.CountSplit(1), num_workers=1)
    model = Recorder()
    trainer = pl.Trainer(
        devices=2, accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, default_root_dir=sys.argv[2]
    )
    trainer.fit(model, data)
    Path(sys.argv[2], f"{trainer.global_rank}.json").write_text(json.dumps([model.trained, model.validated]))
