"""tiling-fused-upstream-ignored: a factor on the loss does not reach the head's gradient."""

import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

head = torch.nn.Linear(1, 1, bias=False)
x, y = torch.ones(1, 1, 1, requires_grad=True), torch.zeros(1, 1)
loss = TiledFusedLogitsLoss.apply(
    lambda m, x, y: m(x).sum(), head, x, y, None, 1, [head.weight], "sum"
)
(0.5 * loss).backward()
expected, observed = 0.5, head.weight.grad.item()
print("expected", expected, "observed", observed)
assert observed == expected
