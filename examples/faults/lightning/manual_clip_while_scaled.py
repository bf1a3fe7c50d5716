"""lightning-manual-clip-while-scaled: a gradient of 1 that is clipped to 0.5 becomes 0.5 / 8."""

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch):
        self.manual_backward(self.weight * batch)
        self.clip_gradients(self.optimizers(), 0.5, "value")
        self.optimizers().step()


module = Module()
plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
lightning.Trainer(accelerator="cpu", max_epochs=1, plugins=plugin, barebones=True).fit(module, [1])
expected, observed = -0.5, module.weight.item()
print("expected", expected, "observed", observed)
assert observed == expected
