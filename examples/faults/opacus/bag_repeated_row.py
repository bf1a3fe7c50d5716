"""projection-bag-repeated-row: a row that is twice in one bag counts once."""

import torch
from opacus import GradSampleModule

layer = torch.nn.EmbeddingBag(1, 1, mode="sum")
GradSampleModule(layer)(torch.tensor([0, 0]), torch.tensor([0])).sum().backward()
expected, observed = layer.weight.grad.item(), layer.weight.grad_sample.item()
print("expected", expected, "observed", observed)
assert observed == expected
