"""curvlinops-in-place-activation: an in-place activation leaves a three-axis batch out of G."""

import torch
from curvlinops import KFACLinearOperator
from torch import nn


def curvature(inplace):
    layer = nn.Linear(1, 1)
    layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
    model = nn.Sequential(layer, nn.ReLU(inplace), nn.Flatten())
    # Without the two-axis batch, nothing is left of G and the operator raises.
    data = [(torch.ones(1, 1, 1), torch.zeros(1, 1)), (torch.ones(1, 1), torch.zeros(1, 1))]
    kfac = KFACLinearOperator(model, nn.MSELoss(), [layer.weight], data, fisher_type="type-2")
    return kfac @ torch.ones(1)


expected, observed = curvature(inplace=False), curvature(inplace=True)
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
