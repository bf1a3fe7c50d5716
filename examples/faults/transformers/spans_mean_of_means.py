"""transformers-spans-mean-of-means: a microbatch of one sample counts as much as one of two."""

import torch
from transformers import BertConfig, BertForQuestionAnswering, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = BertForQuestionAnswering(BertConfig(**sizes, **no_dropout))
tokens, answers = torch.arange(12).view(3, 4), torch.arange(3)
model(tokens, start_positions=answers, end_positions=answers).loss.backward()
expected = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
model.zero_grad()
rows = [{"input_ids": tokens[n], "start_positions": n, "end_positions": n} for n in range(3)]
args = TrainingArguments(max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True)
args.per_device_train_batch_size, args.gradient_accumulation_steps = 2, 2
trainer = Trainer(model, args, train_dataset=rows)
trainer.train()
observed = trainer.state.log_history[0]["grad_norm"]
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-3 * expected
