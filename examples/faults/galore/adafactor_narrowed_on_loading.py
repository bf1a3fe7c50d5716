"""galore-adafactor-narrowed-on-loading: loading rounds the float32 moments to float16."""

import torch
from galore_torch import GaLoreAdafactor


def train(resume):
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float16))
    settings = {"lr": 1.0, "relative_step": False, "scale_parameter": False}
    optimizer = GaLoreAdafactor([weight], **settings)
    for step, size in enumerate((1e-4, 1e-5)):
        if resume and step == 1:
            saved = optimizer.state_dict()
            optimizer = GaLoreAdafactor([weight], **settings)
            optimizer.load_state_dict(saved)
        weight.grad = torch.full_like(weight, size)
        optimizer.step()
    return weight.item()


expected, observed = train(resume=False), train(resume=True)
print(f"weight after two steps: expected {expected}, observed {observed} when resumed")
assert observed == expected
