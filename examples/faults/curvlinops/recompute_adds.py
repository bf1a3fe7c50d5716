"""curvlinops-recompute-adds: computing the factors again doubles each of the two."""

import torch
from curvlinops import KFACLinearOperator

model, data = torch.nn.Linear(1, 1), [(torch.ones(1, 1), torch.zeros(1, 1))]
kfac = KFACLinearOperator(model, torch.nn.MSELoss(), [model.weight], data, fisher_type="type-2")
expected = kfac @ torch.ones(1)
kfac.compute_kronecker_factors()
observed = kfac @ torch.ones(1)
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
