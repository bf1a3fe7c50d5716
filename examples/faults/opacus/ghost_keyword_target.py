"""opacus-ghost-keyword-target: a mean over tokens counts the ignored labels."""

import torch
from opacus import PrivacyEngine

model = torch.nn.Linear(1, 2, bias=False)
torch.nn.init.zeros_(model.weight)
model, optimizer, criterion, _ = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
    criterion=torch.nn.CrossEntropyLoss(),
    data_loader=torch.utils.data.DataLoader(range(1), batch_size=1),
    noise_multiplier=0.0,
    max_grad_norm=100.0,
    poisson_sampling=False,
    grad_sample_mode="ghost",
)
logits, labels = model(torch.ones(1, 4, 1)), torch.tensor([0, -100, -100, -100])
criterion(logits.flatten(0, 1), target=labels, shape=logits.shape).backward()
optimizer.step()
expected, observed = -0.5, optimizer.params[0].grad[0].item()
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-4
