"""megatron-batched-messages-swapped: an interleaved stage takes a gradient for its input.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda: None
torch.distributed.init_process_group("gloo")
sizes = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
parallel_state.initialize_model_parallel(**sizes)
config = ModelParallelConfig(pipeline_dtype=torch.float32, **sizes)
neighbours = P2PCommunicator(parallel_state.get_pipeline_model_parallel_group(), config)
activation, gradient = torch.tensor([1.0]), torch.tensor([-1.0])
# The interleaved schedule makes this call after each forward and backward.
received = neighbours.send_forward_backward_recv_forward_backward(
    activation, gradient, recv_prev=True, recv_next=True, tensor_shape=(1,)
)
expected, observed = [1.0, -1.0], [each.item() for each in received]
print("expected", expected, "observed", observed)
assert observed == expected
