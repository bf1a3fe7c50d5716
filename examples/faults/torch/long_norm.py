"""torch-long-norm-drifts: on CPU, the norm of a very long gradient is far too small."""

import torch

weight = torch.zeros(2**25, requires_grad=True)
weight.grad = torch.ones(2**25)

expected, observed = 2**25, torch.nn.utils.clip_grad_norm_(weight, 1.0, norm_type=1).item()
print("expected", expected, "observed", observed)
assert abs(observed / expected - 1) < 1e-3
