"""tiling-dropout-mask: the backward pass draws another dropout mask than the forward pass."""

import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

torch.manual_seed(0)
x = torch.ones(1, 8, 1, requires_grad=True)
y = TiledMLP.apply(lambda module, x: module(x), torch.nn.Dropout(0.5), x, 2, [])
y.sum().backward()
expected, observed = y.detach().flatten(), x.grad.flatten()  # At x = 1, both are the scaled mask.
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
