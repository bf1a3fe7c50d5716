"""deepspeed-copies-rounded-apart: after 100 steps, the two copies of a tied weight differ.

Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 6`.
"""

import deepspeed
import torch
from deepspeed.pipe import LayerSpec, TiedLayerSpec

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
deepspeed.init_distributed()
torch.manual_seed(torch.distributed.get_rank())
tied = TiedLayerSpec("tied", torch.nn.Linear, 8, 8, bias=False)
layers = [tied, LayerSpec(torch.nn.Linear, 8, 8), LayerSpec(torch.nn.Tanh), tied]
model = deepspeed.PipelineModule(layers, 2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = {"train_batch_size": 3, "gradient_clipping": 0.0, "steps_per_print": 1000}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
batches = ((torch.randn(1, 8), torch.randn(1, 8)) for _ in range(100))
for _ in range(100):
    engine.train_batch(batches)
copies = [torch.empty(8, 8) for _ in range(6)]
torch.distributed.all_gather(copies, model.tied_modules["tied"].weight.data)
expected, observed = 0, (copies[0] - copies[-1]).abs().max().item()
print("expected", expected, "observed", observed)
assert observed == expected
