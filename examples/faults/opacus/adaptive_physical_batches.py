"""opacus-adaptive-physical-batches: half of the batch is clipped, and the limit still moves."""

import torch
from opacus import GradSampleModule
from opacus.optimizers import AdaClipDPOptimizer

model = GradSampleModule(torch.nn.Linear(1, 1, bias=False))
optimizer = AdaClipDPOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.0),
    noise_multiplier=0.0,
    max_grad_norm=1.0,
    expected_batch_size=2,
    target_unclipped_quantile=0.5,
    clipbound_learning_rate=1.0,
    min_clipbound=0.1,
    max_clipbound=10.0,
    unclipped_num_std=1e-30,
)
parts = torch.tensor([[0.5], [2.0]]).split(1)
for part in parts:
    optimizer.signal_skip_step(part is not parts[-1])
    optimizer.zero_grad()
    model(part).mean().backward()
    optimizer.step()
expected, observed = 1.0, float(optimizer.max_grad_norm)
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-4
