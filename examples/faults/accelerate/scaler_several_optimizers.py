"""accelerate-scaler-updated-by-each-optimizer: a second optimizer's gradient is unscaled twice."""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, mixed_precision="fp16")
# What Accelerate sets up by itself on a GPU.
accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
optimizers = accelerator.prepare(*(torch.optim.SGD([each], lr=1.0) for each in weights))
accelerator.backward(sum(weights).sum())
accelerator.clip_grad_norm_(weights, 10.0)
for optimizer in optimizers:
    optimizer.step()
expected, observed = [-1.0, -1.0], [each.item() for each in weights]
print("expected", expected, "observed", observed)
assert observed == expected
