"""deepspeed-batch-size-change-miscounts: after set_train_batch_size, an update comes too early.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for microbatches in (2, 4):
    engine.set_train_batch_size(microbatches)
    for _ in range(microbatches):
        engine.backward(engine(torch.ones(1)).sum())
        engine.step()
expected, observed = -2.0, model.weight.item()
print("expected", expected, "observed", observed)
assert observed == expected
