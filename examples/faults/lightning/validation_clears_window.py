"""lightning-validation-clears-window: only the batch after the validation counts."""

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.weight * batch)
        if batch_idx == 1:
            self.optimizers().step()

    def validation_step(self, batch):
        pass


module = Module()
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, val_check_interval=1, barebones=True)
trainer.fit(module, [1.0, 2.0], [0.0])
expected, observed = -3.0, module.weight.item()
print("expected", expected, "observed", observed)
assert observed == expected
