"""normalization-expand-zero-moments: zero moments expand to NaN."""

import torch
from bergson.gradients import AdafactorNormalizer

normalizer = AdafactorNormalizer(row=torch.zeros(1), col=torch.zeros(1))
expected, observed = 0.0, normalizer.to_adam().weight_avg_sq.item()
print("expected", expected, "observed", observed)
assert observed == expected
