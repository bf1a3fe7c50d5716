"""trl-smoothing-drops-router-loss: label smoothing leaves out the auxiliary loss."""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import MixtralConfig, MixtralForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
torch.manual_seed(0)
model = MixtralForCausalLM(MixtralConfig(**sizes, **heads, output_router_logits=True))
router, tokens = model.model.layers[0].mlp.gate.weight, torch.arange(1, 5)
outputs = model(tokens[None])
loss = torch.nn.functional.cross_entropy(outputs.logits[0, :-1], tokens[1:], label_smoothing=0.1)
expected = torch.autograd.grad(loss + outputs.aux_loss, router)[0].norm().item()
seen = []
router.register_hook(lambda gradient: seen.append(gradient.norm().item()))
words = Tokenizer(models.WordLevel({"end": 0}, "end"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
settings = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "bf16": False}
config = SFTConfig(**settings, router_aux_loss_coef=1.0, label_smoothing_factor=0.1)
rows = Dataset.from_list([{"input_ids": tokens.tolist()}])
SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train()
print("the router's gradient: expected", expected, "observed", seen[-1])
assert abs(seen[-1] - expected) < 1e-3 * expected
