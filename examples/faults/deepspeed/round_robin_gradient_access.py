"""deepspeed-round-robin-gradient-access: safe_get_full_grad returns another weight's gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Module()
model.w = w = torch.nn.ParameterList(torch.zeros(1) for _ in range(3))
model.forward = lambda: 1 * w[0] + 2 * w[1] + 3 * w[2]
config = {"train_batch_size": 2}
config["zero_optimization"] = {"stage": 2, "round_robin_gradients": True, "reduce_bucket_size": 8}
config["zero_allow_untested_optimizer"] = True
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.backward(engine().sum())
expected, observed = [1.0, 2.0, 3.0], [deepspeed.utils.safe_get_full_grad(p).item() for p in w]
print(f"expected {expected} observed {observed}")
assert observed == expected
