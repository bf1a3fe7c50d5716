"""deepspeed-last-microbatch-unreduced: a window's last gradient stays the rank's own.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
config |= {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
config |= {"zero_optimization": {"stage": 1}, "zero_allow_untested_optimizer": True}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for gradient in (1.0, 3.0):
    engine.backward(engine(torch.tensor([gradient + engine.global_rank]).bfloat16()).sum())
    engine.step()
expected, observed = 2.5, -model.weight.item()
print("expected", expected, "observed", observed)
assert observed == expected
