"""torch-hsdp-deferred-all-reduce-idle-module: a module that sits out the last pass has no gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replica", "shard"))


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in range(2))

    def forward(self, x, expert):
        return self.experts[expert](x).sum()


def gradients(setter):
    model = Experts()
    for module in (*model.experts, model):
        fully_shard(module, mesh=mesh)
    for expert, x in enumerate((1.0, 2.0)):
        getattr(model, setter)(expert == 1)
        model(torch.tensor([x]), expert).backward()
    return [0.0 if p.grad is None else p.grad.to_local().item() for p in model.parameters()]


expected, observed = gradients("set_requires_gradient_sync"), gradients("set_requires_all_reduce")
print("expected", expected, "observed", observed)
assert observed == expected
