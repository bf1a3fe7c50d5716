"""tiling-chunked-mean-of-nothing: with every label ignored, only the chunked gradient is NaN."""

import torch
from torch.nn.functional import linear_cross_entropy


def gradient(options):
    head = torch.ones(2, 1, requires_grad=True)
    linear_cross_entropy(torch.ones(1, 1), head, torch.tensor([-100]), options=options).backward()
    return head.grad


expected = gradient(None)
observed = gradient(torch.nn.LinearCrossEntropyOptions(batch_chunk_size=1))
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
