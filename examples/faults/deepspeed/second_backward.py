"""deepspeed-second-backward-on-one-graph: two losses of one forward get a wrong gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.


def update(stage):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {"train_batch_size": 1, "gradient_clipping": 0.0, "bf16": {"enabled": True}}
    config["data_types"] = {"grad_accum_dtype": "fp32"}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 8}
    config["zero_allow_untested_optimizer"] = True
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    output = engine(torch.ones(1).bfloat16()).sum()
    engine.backward(output * 1, retain_graph=True)
    engine.backward(output * 2)
    engine.step()
    return -model.weight.item()


expected, observed = 3.0, update(stage=1)
print("expected", expected, "observed", observed)
assert observed == expected
