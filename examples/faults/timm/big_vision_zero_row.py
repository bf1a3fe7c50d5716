"""timm-big-vision-zero-row: a zero row of a float16 gradient makes that row of the weight NaN."""

import torch
from timm.optim.adafactor_bv import AdafactorBigVision

weight = torch.nn.Parameter(torch.zeros(16, 16, dtype=torch.float16))
weight.grad = torch.full_like(weight, 4.0)
weight.grad[0] = 0
AdafactorBigVision([weight]).step()
print(f"an element of the first row: expected 0.0, observed {weight[0, 0].item()}")
assert weight[0, 0] == 0
