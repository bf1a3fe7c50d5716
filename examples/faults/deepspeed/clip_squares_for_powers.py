"""deepspeed-clip-squares-for-powers: the 1-norm of 3 and 4 is 25.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
deepspeed.init_distributed("gloo")
weights = [torch.zeros(1), torch.zeros(1)]
weights[0].grad, weights[1].grad = torch.tensor([3.0]), torch.tensor([4.0])
expected, observed = 7.0, deepspeed.runtime.utils.clip_grad_norm_(weights, 100.0, 1).item()
print("expected", expected, "observed", observed)
assert observed == expected
