"""tiling-chunked-loss-bfloat16-sum: the sum over chunks stalls in bfloat16."""

import torch
from torch.nn.functional import linear_cross_entropy

x, head = torch.ones(1024, 1).bfloat16(), torch.zeros(2, 1).bfloat16()
labels = torch.zeros(1024, dtype=torch.long)
options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=1, acc_dtype=torch.float32)
expected = linear_cross_entropy(x.float(), head.float(), labels, reduction="sum").item()
observed = linear_cross_entropy(x, head, labels, reduction="sum", options=options).item()
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 0.02 * expected
