"""lightning-none-drops-window: with a scaler, the first batch makes no update either."""

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

    def training_step(self, batch, batch_idx):
        return self.weight * batch if batch_idx == 0 else None


def fit(plugins):
    module, settings = Module(), {"accelerator": "cpu", "max_epochs": 1, "barebones": True}
    lightning.Trainer(accumulate_grad_batches=2, plugins=plugins, **settings).fit(module, [1.0] * 2)
    return module.weight.item()


plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
expected, observed = fit([]), fit([plugin])
print("expected", expected, "observed", observed)
assert observed == expected
