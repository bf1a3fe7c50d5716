"""tiling-frozen-input: the tiled weights get no gradient when the input needs none."""

import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP

mlp, head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
y = TiledMLP.apply(lambda module, x: module(x), mlp, torch.ones(1, 1, 1), 1, [*mlp.parameters()])
head(y).sum().backward()
expected, observed = head.weight.item(), mlp.weight.grad
print("expected", expected, "observed", observed)
assert observed == expected
