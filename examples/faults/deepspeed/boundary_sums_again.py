"""deepspeed-boundary-sums-again: of two backward calls in a step, the first counts twice.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 2, "gradient_clipping": 0.0, "gradient_allreduce_op": "sum"}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for x in (1.0, 10.0):
    engine.backward(engine(torch.tensor([x])).sum())
engine.step()
expected, observed = 2 * (1.0 + 10.0), -model.weight.item()
print("expected", expected, "observed", observed)
assert observed == expected
