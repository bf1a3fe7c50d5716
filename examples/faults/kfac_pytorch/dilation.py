"""kfac-pytorch-dilation: A is that of an undilated convolution."""

import torch
from kfac.preconditioner import KFACPreconditioner


def factor(pixels, dilation):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, (1, 2), dilation=dilation, bias=False))
    preconditioner = KFACPreconditioner(model, factor_decay=0.5)
    model(torch.tensor([[[pixels]]])).sum().backward()
    return preconditioner.state_dict()["layers"]["0"]["A"]


# Both layers see the one patch (1, 3).
expected, observed = factor([1.0, 3.0], dilation=1), factor([1.0, 2.0, 3.0], dilation=2)
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
