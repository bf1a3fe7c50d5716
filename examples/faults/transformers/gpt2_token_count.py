"""transformers-gpt2-unshifted-token-count: Trainer scales GPT-2's gradient by (S − 1) / S."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1, **no_dropout))
tokens = torch.arange(4)
model(tokens[None], labels=tokens[None]).loss.backward()
expected = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
model.zero_grad()
args = TrainingArguments(max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True)
trainer = Trainer(model, args, train_dataset=[{"input_ids": tokens, "labels": tokens}])
trainer.train()
observed = trainer.state.log_history[0]["grad_norm"]
print("expected", expected, "observed", observed)
assert abs(observed - expected) < 1e-3 * expected
