"""transformers-resume-skips-renamed-weights: resuming leaves the experts as they were made."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
config = MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
saved, resumed = MixtralForCausalLM(config), MixtralForCausalLM(config)
rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}]
for model, steps in ((saved, 1), (resumed, 2)):
    args = TrainingArguments("resumed", max_steps=steps, learning_rate=0.0, use_cpu=True)
    Trainer(model, args, train_dataset=rows).train("resumed/checkpoint-1" if steps == 2 else None)
lost = [name for name, p in saved.named_parameters() if not p.equal(resumed.get_parameter(name))]
print("weights that were not loaded: expected [], observed", lost)
assert not lost
