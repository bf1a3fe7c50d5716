"""torch-pipeline-eval-clears-fsdp2-gradients: the first of two steps is lost.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

torch.distributed.init_process_group("gloo")
# Each rank is a replica, with a pipeline of its own.
mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "pipeline"))
group, cpu = mesh["pipeline"].get_group(), torch.device("cpu")
layer, ones = fully_shard(torch.nn.Linear(1, 1, bias=False), mesh=mesh["data"]), torch.ones(1, 1)
stage = PipelineStage(layer, 0, 1, cpu, group=group)
schedule = ScheduleGPipe(stage, 1, lambda output, _: output.mean())
schedule.step(ones, target=ones)
with torch.no_grad():
    schedule.eval(ones, target=ones)
schedule.step(ones, target=ones)
expected, observed = 2.0, layer.weight.grad.full_tensor().item()
print("expected", expected, "observed", observed)
assert observed == expected
