"""opacus-scheduled-limit-ignored: ghost clipping keeps its first limit."""

import torch
from opacus import PrivacyEngine
from opacus.schedulers import ExponentialGradClip

model = torch.nn.Linear(1, 2, bias=False)
torch.nn.init.zeros_(model.weight)
model, optimizer, criterion, _ = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
    criterion=torch.nn.CrossEntropyLoss(),
    data_loader=torch.utils.data.DataLoader(range(1), batch_size=1),
    noise_multiplier=0.0,
    max_grad_norm=0.5,
    poisson_sampling=False,
    grad_sample_mode="ghost",
)
ExponentialGradClip(optimizer, gamma=0.5).step()
criterion(model(torch.ones(1, 1)), torch.tensor([0])).backward()
optimizer.step()
expected, observed = optimizer.max_grad_norm, optimizer.params[0].grad.norm().item()
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-4
