"""deepspeed-growing-loss-scale-halves-a-step: a step in which the scale doubles is halved.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Some CPUs are refused.
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 1, "gradient_clipping": 0.0}
config["fp16"] = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 1}
config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 8}
config["zero_allow_untested_optimizer"] = True
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(2):
    engine.backward(engine(torch.ones(1).half()).sum())
    engine.step()
expected, observed = -2.0, model.weight.item()
print("expected", expected, "observed", observed)
assert observed == expected
