"""deepspeed-stage1-overlap-drops-idle-parameter: a weight that is idle at the end is not reduced.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Module()
model.w = w = torch.nn.ParameterList(torch.zeros(1) for _ in range(2))
model.forward = lambda x, used: x * sum(w[:used])
config = {"train_batch_size": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
config["zero_optimization"] = {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 8}
config["zero_allow_untested_optimizer"] = True
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for used in (2, 1):
    engine.backward(engine(1.0 + engine.global_rank, used).sum())
    engine.step()
expected, observed = -(1 + 2) / 4, w[1].item()  # The mean of 2 microbatches on 2 ranks.
print(f"expected {expected} observed {observed}")
assert observed == expected
