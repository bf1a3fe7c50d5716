"""tiling-mean-divides-other-term: another term's gradient is divided by the tile count."""

import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import sequence_tiled_compute

x, weight = torch.ones(1, 2, 1, requires_grad=True), torch.tensor(1.0, requires_grad=True)
other = 3 * weight
loss = sequence_tiled_compute(lambda x: x.mean(), 2, 2, {"x": x}, {}, "x", [], 0, "mean")
(loss + other).backward()
expected, observed = 3.0, weight.grad.item()
print("expected", expected, "observed", observed)
assert observed == expected
