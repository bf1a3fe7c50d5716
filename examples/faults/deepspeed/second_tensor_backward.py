"""deepspeed-second-tensor-backward-not-ended: after two loss.backward() calls, training stops.
Run with `torchrun --standalone --local-addr 127.0.0.1`."""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.


def updates(on_the_tensor):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {"train_batch_size": 1, "gradient_clipping": 0.0}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 8}
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    backward = torch.autograd.backward if on_the_tensor else engine.backward
    weights = []
    for _ in range(2):
        output = engine(torch.ones(1)).sum()
        backward(output * 1, retain_graph=True)
        backward(output * 2)
        engine.step()
        weights.append(model.weight.item())
    return weights


expected, observed = updates(on_the_tensor=False), updates(on_the_tensor=True)
print("expected", expected, "observed", observed)
assert observed == expected
