"""opacus-adaptive-ghost-batch-loss: one example moves the gradient far past the limit."""

import torch
from opacus.utils.adaptive_clipping.adaptive_clipping_utils import PrivacyEngineAdaptiveClipping

model = torch.nn.Linear(1, 2, bias=False)
torch.nn.init.zeros_(model.weight)
model, optimizer, criterion, _ = PrivacyEngineAdaptiveClipping().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
    criterion=torch.nn.CrossEntropyLoss(),
    data_loader=torch.utils.data.DataLoader(range(2), batch_size=2),
    noise_multiplier=0.0,
    max_grad_norm=1.0,
    poisson_sampling=False,
    grad_sample_mode="ghost",
    clipbound_learning_rate=0.0,
)
criterion(model(torch.tensor([[0.0], [100.0]])), torch.tensor([0, 0])).backward()
optimizer.step()
expected, observed = 0.5, optimizer.params[0].grad.norm().item()
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-4
