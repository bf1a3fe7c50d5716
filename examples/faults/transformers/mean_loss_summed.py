"""transformers-mean-loss-summed: Trainer multiplies a token classifier's gradient by K."""

import torch
from transformers import BertConfig, BertForTokenClassification, Trainer, TrainingArguments

sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = BertForTokenClassification(BertConfig(**sizes, **no_dropout))
row = {"input_ids": torch.arange(4), "labels": torch.tensor([0, 1, 1, 1])}
model(row["input_ids"][None], labels=row["labels"][None]).loss.backward()
expected = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
model.zero_grad()
args = TrainingArguments(max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True)
args.per_device_train_batch_size, args.gradient_accumulation_steps = 1, 2
trainer = Trainer(model, args, train_dataset=[row] * 2)
trainer.train()
observed = trainer.state.log_history[0]["grad_norm"]
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-3 * expected
