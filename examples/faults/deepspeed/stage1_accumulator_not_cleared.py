"""deepspeed-stage1-accumulator-not-cleared: two backward calls on one graph give too much.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
model = torch.nn.Sequential(*(torch.nn.Linear(4, 1, bias=False) for _ in range(2)))
model.forward = lambda x: sum(layer(x) for layer in model)
for weight in model.parameters():
    torch.nn.init.zeros_(weight)
config = {"train_batch_size": 2, "gradient_clipping": 0.0, "bf16": {"enabled": True}}
config["data_types"] = {"grad_accum_dtype": "fp32"}
config["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 16}
config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
output = engine(torch.ones(4).bfloat16()).sum()
engine.backward(output * 1, retain_graph=True)
engine.backward(output * 1)
engine.step()
expected, observed = 2.0, -model[0].weight[0, 0].item()
print("expected", expected, "observed", observed)
assert observed == expected
