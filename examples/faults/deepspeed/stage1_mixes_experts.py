"""deepspeed-stage1-mixes-experts: experts with the gradients 3 and -4 both get -1.

Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`.
"""

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a C++ build.
expert = torch.nn.Linear(1, 1, bias=False)
model = deepspeed.moe.layer.MoE(1, expert, 2, ep_size=2, min_capacity=0, drop_tokens=False)
# Each rank has the tokens 3 and -4. The first goes to expert 0, the second to expert 1.
model.deepspeed_moe.gate.wg.weight.data = torch.tensor([[32.0], [-32.0]])
split = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer
optimizer = torch.optim.SGD(split({"params": list(model.parameters()), "name": "all"}), lr=1.0)
config = {"train_batch_size": 2, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
config["zero_optimization"] = {"stage": 1, "contiguous_gradients": False}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
(weight,) = model.deepspeed_moe.experts.parameters()
engine.backward(engine(torch.tensor([[3.0], [-4.0]]))[0].sum())
expected = (3.0, -4.0)[engine.global_rank]
observed = deepspeed.utils.safe_get_full_grad(weight).item()
print("expected", expected, "observed", observed)
assert observed == expected
