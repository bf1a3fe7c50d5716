"""tiling-fused-zero1-early-reduction: the head's gradient lacks the second microbatch.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Linear(1, 5)  # Its weight and bias overflow a bucket of 8.
torch.nn.utils.vector_to_parameters(torch.zeros(10), model.parameters())
loss, y = lambda m, x, y: (x @ m.weight.T + m.bias).sum(), torch.zeros(1, 1)
params = list(model.parameters())
model.forward = lambda x: TiledFusedLogitsLoss.apply(loss, model, x, y, None, 1, params, "sum")
config = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
config["zero_optimization"] = {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 8}
config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for x in (1.0, 2.0):
    # Times 2 makes the upstream gradient 1, which keeps tiling-fused-upstream-ignored out of it.
    engine.backward(2 * engine(torch.tensor([[[x]]], requires_grad=True)))
    engine.step()
expected = [-3.0] * 5 + [-2.0] * 5
observed = model.weight.flatten().tolist() + model.bias.tolist()
print("expected", expected, "observed", observed)
assert observed == expected
