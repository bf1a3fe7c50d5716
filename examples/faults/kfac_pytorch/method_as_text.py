"""kfac-pytorch-method-as-text: settings that are refused with the enum are accepted with text."""

import torch
from kfac.enums import ComputeMethod
from kfac.preconditioner import KFACPreconditioner


def outcome(method):
    try:
        KFACPreconditioner(torch.nn.Linear(1, 1), compute_method=method, colocate_factors=False)
    except ValueError:
        return "refused"
    return "accepted"


expected, observed = outcome(ComputeMethod.EIGEN), outcome("eigen")
print("expected", expected, "observed", observed)
assert observed == expected
