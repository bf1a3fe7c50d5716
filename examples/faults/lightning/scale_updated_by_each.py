"""lightning-scale-updated-by-each: the second optimizer's gradient is unscaled twice."""

import lightning
import torch
from lightning.fabric.plugins import MixedPrecision

plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
fabric, layer = lightning.Fabric(accelerator="cpu", plugins=plugin), torch.nn.Linear(1, 1)
torch.nn.init.zeros_(layer.bias)
plain = [torch.optim.SGD([each], lr=1.0) for each in layer.parameters()]
model, *optimizers = fabric.setup(layer, *plain)
fabric.backward(model(torch.ones(1)).sum())
for optimizer in optimizers:
    fabric.clip_gradients(model, optimizer, clip_val=100.0)
for optimizer in optimizers:
    optimizer.step()
expected, observed = -1.0, layer.bias.item()
print("expected", expected, "observed", observed)
assert observed == expected
