"""megatron-fused-loss-rounds-to-bfloat16: a float32 gradient keeps 8 bits.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1`."""

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

torch.distributed.init_process_group("gloo")
torch.compiler.set_stance("force_eager")
parallel_state.initialize_model_parallel()
logits = torch.tensor([[[1.0, 0.0]]], requires_grad=True)
group = parallel_state.get_tensor_model_parallel_group()
fused_vocab_parallel_cross_entropy(logits.clone(), torch.tensor([[0]]), group).backward()
expected, observed = logits.softmax(-1)[0, 0, 1].item(), logits.grad[0, 0, 1].item()
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-6
