"""deepspeed-own-output-divided-by-k: `scale_wrt_gas=False` has no effect on a model's own loss.

Run with `torchrun --standalone --local-addr 127.0.0.1`.
"""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Linear(1, 1, bias=False)
model.register_forward_hook(lambda module, inputs, output: output.sum())
config = {"train_batch_size": 2, "gradient_accumulation_steps": 2}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
loss = engine(torch.ones(1))
engine.backward(loss, scale_wrt_gas=False)
expected, observed = 1.0, model.weight.grad.item()
print("expected", expected, "observed", observed)
assert observed == expected
