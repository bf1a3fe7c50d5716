"""lightning-scheduler-not-loaded: the scheduler stays at step 0. It writes the folder saved/.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

strategy = ModelParallelStrategy(lambda m, mesh: fully_shard(m, mesh=mesh["data_parallel"]), 2, 1)
fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
fabric.launch()
model = fabric.setup(torch.nn.Linear(1, 2, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
saved, fresh = (torch.optim.lr_scheduler.StepLR(optimizer, 1) for _ in range(2))
saved.step()
fabric.save("saved", {"model": model, "scheduler": saved})
fabric.barrier()
state = {"model": model, "scheduler": fresh}
fabric.load("saved", state)
expected, observed = saved.last_epoch, fresh.last_epoch
print("expected", expected, "observed", observed)
assert observed == expected
