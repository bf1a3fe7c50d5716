"""deepspeed-coalesced-ignores-accumulation-dtype: float32 accumulation is done in bfloat16.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Linear(1, 1, bias=False)
config = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": {"enabled": True}}
config |= {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 8}
config["zero_allow_untested_optimizer"] = True
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
with engine.coalesce_grad_reduction():
    for gradient in (512.0, 1.0):
        engine.backward(engine(torch.tensor([gradient]).bfloat16()).sum())
expected, observed = 256.5, deepspeed.utils.safe_get_full_grad(model.weight).item()
print("expected", expected, "observed", observed)
assert observed == expected
