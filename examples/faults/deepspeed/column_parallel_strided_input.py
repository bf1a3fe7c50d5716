"""deepspeed-column-parallel-strided-input: the input's gradient is one rank's part alone.

Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`.
"""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
torch.nn.init.ones_(model[0].weight)
spec = {"patterns": ["0.weight"], "partition_type": "column", "gather_output": True}
config = {
    "train_micro_batch_size_per_gpu": 1,
    "tensor_parallel": {"autotp_size": 2, "partition_config": {"layer_specs": [spec]}},
}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
features = torch.ones(1, 2, 3, requires_grad=True)  # [examples, channels, tokens], as from Conv1d
engine.backward(engine(features.transpose(1, 2)).sum())
expected, observed = [2.0], features.grad.unique().tolist()
print("expected", expected, "observed", observed)
assert observed == expected
