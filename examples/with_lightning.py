"""Lightning, with catch. Pass a map's path as the plugin's first argument to start from one."""

import lightning
import torch
from quickstart import batches, build_model, loss

from fp16doctor.integrations.lightning import PrecisionPlugin


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build_model()

    def training_step(self, batch):
        return loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


plugin = PrecisionPlugin(root="net", catch=True, emulate_cuda=not torch.cuda.is_available())
trainer = lightning.Trainer(plugins=[plugin], devices=1, max_steps=30, logger=False, enable_checkpointing=False)
trainer.fit(Task(), batches())
print(plugin.runtime.stats())
