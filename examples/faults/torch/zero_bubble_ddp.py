"""torch-zero-bubble-ddp-unreduced: each replica keeps its own gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

torch.distributed.init_process_group("gloo")
# Each rank is a replica, with a pipeline of its own.
mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "pipeline"))
group, cpu = mesh["pipeline"].get_group(), torch.device("cpu")
layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
for layer in layers:
    torch.nn.init.ones_(layer.weight)
models = map(torch.nn.parallel.DistributedDataParallel, layers)
stages = [PipelineStage(each, index, 2, cpu, group=group) for index, each in enumerate(models)]
schedule = ScheduleInterleavedZeroBubble(stages, 1, lambda output, _: output.mean())
inputs = torch.full((1, 1), 1.0 + torch.distributed.get_rank())
schedule.step(inputs, target=inputs)
expected, observed = 1.5, layers[1].weight.grad.item()
print("expected", expected, "observed", observed)
assert observed == expected
