"""opacus-fsdp2-sum-averaged: a sum over two examples gives their mean.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from opacus import PrivacyEngine
from opacus.utils.fsdp_utils import FSDP2Wrapper

torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(1, 2, bias=False))
torch.nn.init.zeros_(model[0].weight)
model = FSDP2Wrapper(model)
model, optimizer, criterion, _ = PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
    criterion=torch.nn.CrossEntropyLoss(reduction="sum"),
    data_loader=torch.utils.data.DataLoader(range(2), batch_size=2),
    noise_multiplier=0.0,
    max_grad_norm=100.0,
    loss_reduction="sum",
    poisson_sampling=False,
    grad_sample_mode="ghost_fsdp",
)
criterion(model(torch.ones(1, 1)), torch.tensor([0])).backward()
optimizer.step()
expected, observed = -1.0, optimizer.params[0].grad.full_tensor()[0].item()
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-4
