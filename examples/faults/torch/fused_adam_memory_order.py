"""normalization-fused-memory-order: fused Adam pairs gradients with the wrong weights."""

import torch

weight = torch.zeros(2, 2, requires_grad=True)
weight.grad = torch.tensor([[1.0, 1.0], [-1.0, -1.0]]).T
torch.optim.Adam([weight], lr=1.0, fused=True).step()
expected, observed = -weight.grad.sign(), weight.detach()
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
