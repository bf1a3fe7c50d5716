"""megatron-smoothed-loss-infinite: the logits 128 and 0, with smoothing.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1`."""

import torch
from megatron.core import parallel_state, tensor_parallel

torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel()
logits = torch.tensor([[[128.0, 0.0]]])
loss = tensor_parallel.vocab_parallel_cross_entropy(logits, torch.tensor([[0]]), 0.125)
expected, observed = 16.0, loss.item()
print("expected", expected, "observed", observed)
assert observed == expected
