"""transformers-reentrant-drops-router-loss: the auxiliary loss has no gradient."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
torch.manual_seed(0)
model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, output_router_logits=True))
model.router_aux_loss_coef = 1.0
router, tokens = model.model.layers[0].mlp.gate.weight, torch.arange(4)[None]
model(tokens, labels=tokens).loss.backward()
expected = router.grad.norm().item()
model.zero_grad()
model.gradient_checkpointing_enable({"use_reentrant": True})
model(tokens, labels=tokens).loss.backward()
observed = router.grad.norm().item()
print("the router's gradient: expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-3 * expected
