"""deepspeed-tied-weights-unreduced-with-accumulator: each stage steps by its own gradient.

Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`.
"""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Some CPUs are refused.
deepspeed.init_distributed()
layers = [
    deepspeed.pipe.TiedLayerSpec("table", torch.nn.Embedding, 1, 2, forward_fn=forward)
    for forward in (lambda table, x: x + table.weight, lambda table, x: x + 2 * table.weight)
]
model = deepspeed.PipelineModule(layers, 2, loss_fn=lambda output, label: output.sum())
(weight,) = model.parameters()
torch.nn.init.zeros_(weight)
config = {
    "train_batch_size": 1,
    "gradient_clipping": 0.0,
    "fp16": {"enabled": True, "loss_scale": 1},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 8},
    "zero_allow_untested_optimizer": True,
}
optimizer = torch.optim.SGD([weight], lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
engine.train_batch(iter([(torch.zeros(1, 2).half(), torch.zeros(1))]))
expected, observed = [[-3.0, -3.0]], weight.tolist()
print("expected", expected, "observed", observed)
assert observed == expected
