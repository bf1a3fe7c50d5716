"""kfac-pytorch-padding-mode: A is that of zero padding."""

import torch
from kfac.preconditioner import KFACPreconditioner
from torch import nn


def factor(*layers):
    model = nn.Sequential(*layers)
    preconditioner = KFACPreconditioner(model, factor_decay=0.5)
    model(torch.ones(1, 1, 1, 1)).sum().backward()
    (factors,) = preconditioner.state_dict()["layers"].values()
    return factors["A"]


expected = factor(nn.ReplicationPad2d(1), nn.Conv2d(1, 1, 1, bias=False))
observed = factor(nn.Conv2d(1, 1, 1, padding=1, padding_mode="replicate", bias=False))
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
