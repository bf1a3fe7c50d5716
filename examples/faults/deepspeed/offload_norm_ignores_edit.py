"""deepspeed-offload-norm-ignores-edit: an edited gradient is clipped by its earlier norm.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 1, "gradient_clipping": 1.0, "zero_force_ds_cpu_optimizer": False}
config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 8}
config["zero_allow_untested_optimizer"] = True
config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.backward(engine(torch.tensor([40.0])).sum())
deepspeed.utils.safe_set_full_grad(model.weight, torch.tensor([[0.5]]))  # Now under the limit.
engine.step()
expected, observed = -0.5, model.weight.item()
print("expected", expected, "observed", observed)
assert observed == expected
