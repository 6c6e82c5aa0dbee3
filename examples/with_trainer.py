"""Transformers' Trainer, with catch. Pass a map's path as attach's second argument to start from one."""

import itertools
import tempfile

import torch
from quickstart import batches, build_model, loss
from transformers import Trainer, TrainingArguments

from fp16doctor.integrations.transformers import attach


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build_model()

    def forward(self, input_ids):
        return {"loss": loss(self.net, input_ids)}


rows = [{"input_ids": row} for batch in itertools.islice(batches(), 20) for row in batch]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=30, learning_rate=1e-3, logging_steps=10, save_strategy="no")
    trainer = Trainer(WithLoss(), arguments, train_dataset=rows)
    precision = attach(trainer, catch=True, emulate_cuda=not torch.cuda.is_available())
    trainer.train()
print(precision.stats())
