"""opacus-ghost-squares-underflow: a float16 gradient of norm 2**-7 is taken to have none."""

import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping

layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.float16)
model = GradSampleModuleFastGradientClipping(layer, loss_reduction="sum", use_ghost_clipping=True)
(model(torch.tensor([[64.0]]).half()) * 2.0**-13).sum().backward()
expected, observed = 2.0**-7, model.get_norm_sample().item()
print("expected", expected, "observed", observed)
assert observed == expected
