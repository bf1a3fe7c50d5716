"""deepspeed-stage0-norm-loses-marks: the norm of the shards [3] and [4] is 3.

Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`.
"""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Sequential(torch.nn.Linear(1, 2, bias=False))
spec = {"patterns": ["0.weight"], "partition_type": "column", "gather_output": True}
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "tensor_parallel": {"autotp_size": 2, "partition_config": {"layer_specs": [spec]}},
}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.backward((engine(torch.ones(1, 1).bfloat16()) * torch.tensor([3.0, 4.0])).sum())
engine.step()
expected, observed = 5.0, engine.get_global_grad_norm()
print("expected", expected, "observed", observed)
assert observed == expected
