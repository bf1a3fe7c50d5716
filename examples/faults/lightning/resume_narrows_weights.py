"""lightning-resume-narrows-weights: float64 weights come back rounded. It writes last.ckpt."""

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch):
        return self.weight * batch


def fit(checkpoint):
    module = Module()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision=64, barebones=True)
    trainer.fit(module, [0.1], ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
    return module.weight.item()


expected, observed = fit(None), fit("last.ckpt")
print("expected", expected, "observed", observed)
assert observed == expected
