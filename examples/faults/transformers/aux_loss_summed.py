"""transformers-aux-loss-summed: Trainer counts the auxiliary loss once for each microbatch."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
torch.manual_seed(0)
model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, output_router_logits=True))
model.router_aux_loss_coef = 1.0
router, tokens = model.model.layers[0].mlp.gate.weight, torch.arange(4)
model(tokens[None], labels=tokens[None]).loss.backward()
expected = router.grad.norm().item()
model.zero_grad()
seen = []
router.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.norm().item()))
args = TrainingArguments(max_steps=1, save_strategy="no", use_cpu=True)
args.per_device_train_batch_size, args.gradient_accumulation_steps = 1, 2
Trainer(model, args, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 2).train()
print("the router's gradient: expected", expected, "observed", seen[-1])
assert abs(seen[-1] - expected) < 1e-3 * expected
