"""curvlinops-padding-mode: the curvature is that of zero padding."""

import torch
from curvlinops import KFACLinearOperator
from torch import nn


def curvature(*layers):
    model = nn.Sequential(*layers, nn.Flatten())
    data = [(torch.ones(1, 1, 1, 1), torch.zeros(1, 9))]
    kfac = KFACLinearOperator(model, nn.MSELoss(), [layers[-1].weight], data, fisher_type="type-2")
    return kfac @ torch.ones(1)


expected = curvature(nn.ReplicationPad2d(1), nn.Conv2d(1, 1, 1))
observed = curvature(nn.Conv2d(1, 1, 1, padding=1, padding_mode="replicate"))
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
