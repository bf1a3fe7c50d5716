"""torch-zero-bubble-resharded: a module inside the second stage gets no gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

torch.distributed.init_process_group("gloo")
# Each rank is a replica, with a pipeline of its own.
mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "pipeline"))
group, cpu = mesh["pipeline"].get_group(), torch.device("cpu")
layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
for layer in layers:
    torch.nn.init.ones_(layer.weight)
    fully_shard(layer, mesh=mesh["data"])
models = [fully_shard(torch.nn.Sequential(layer), mesh=mesh["data"]) for layer in layers]
stages = [PipelineStage(each, index, 2, cpu, group=group) for index, each in enumerate(models)]
schedule = ScheduleInterleavedZeroBubble(stages, 1, lambda output, _: output.mean())
schedule.step(torch.ones(1, 1), target=torch.ones(1, 1))
gradient = layers[1].weight.grad
expected, observed = 1.0, None if gradient is None else gradient.full_tensor().item()
print("expected", expected, "observed", observed)
assert observed == expected
