"""normalization-muon-momentum-overwritten: in bfloat16, a step normalizes Muon's momentum."""

import torch

weight = torch.zeros(1, 2, dtype=torch.bfloat16)
weight.grad = torch.tensor([[6.0, 8.0]], dtype=torch.bfloat16)
optimizer = torch.optim.Muon([weight], momentum=0.5, nesterov=False)
optimizer.step()
expected, observed = weight.grad / 2, optimizer.state[weight]["momentum_buffer"]
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
