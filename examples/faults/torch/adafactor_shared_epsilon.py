"""normalization-adafactor-shared-epsilon: a weight's update depends on its neighbour's dtype."""

import torch


def step_beside(dtype):
    other, weight = torch.ones(1, dtype=dtype), torch.ones(1)
    other.grad, weight.grad = torch.ones_like(other), torch.tensor([1e-4])
    torch.optim.Adafactor([other, weight], lr=0.5).step()
    return weight


expected, observed = step_beside(torch.float32), step_beside(torch.bfloat16)
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
