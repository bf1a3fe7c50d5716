"""lightning-resume-forgets-count: after resuming, K = 2 has become 1. It writes step.ckpt."""

import lightning
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch, batch_idx):
        return self.weight * batch

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1:
            self.trainer.save_checkpoint("step.ckpt")


def fit(checkpoint):
    module, callback = Module(), GradientAccumulationScheduler({0: 2})
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callback, barebones=True)
    trainer.fit(module, [1.0] * 4, ckpt_path=checkpoint)
    return module.weight.item()


expected, observed = fit(None), fit("step.ckpt")
print("expected", expected, "observed", observed)
assert observed == expected
