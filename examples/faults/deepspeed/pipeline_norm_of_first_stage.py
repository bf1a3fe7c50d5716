"""deepspeed-pipeline-norm-of-first-stage: gradients of 3 and 4 pass a limit of 4 unclipped.

Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`.
"""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
deepspeed.init_distributed()
layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
for layer, value in zip(layers, (4.0, 3.0), strict=True):
    torch.nn.init.constant_(layer.weight, value)
model = deepspeed.PipelineModule(layers, 2, loss_fn=lambda output, label: output.sum())
(weight,) = model.parameters()
before = weight.item()
config = {"train_batch_size": 1, "gradient_clipping": 4.0}
optimizer = torch.optim.SGD([weight], lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.train_batch(iter([(torch.ones(1), torch.zeros(1))]))
expected, observed = (2.4, 3.2)[engine.stage_id], round(before - weight.item(), 3)
print("expected", expected, "observed", observed)
assert observed == expected
