"""megatron-smoothing-over-local-vocabulary: four equal logits, on two ranks.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from megatron.core import parallel_state, tensor_parallel

torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel(2)
logits = torch.zeros(1, 1, 2, requires_grad=True)
loss = tensor_parallel.vocab_parallel_cross_entropy(logits.clone(), torch.tensor([[0]]), 0.3)
loss.backward()
expected = [[-0.45, 0.15], [0.15, 0.15]][torch.distributed.get_rank()]
observed = [round(each, 4) for each in logits.grad.flatten().tolist()]
print("expected", expected, "observed", observed)
assert observed == expected
