"""transformers-stream-keeps-last-batch: `dataloader_drop_last` has no effect on a stream."""

import torch
from transformers import Trainer, TrainingArguments


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([{"input": torch.ones(1)}] * 3)


args = TrainingArguments(
    max_steps=2, per_device_train_batch_size=2, dataloader_drop_last=True, use_cpu=True
)
loader = Trainer(torch.nn.Linear(1, 1), args, train_dataset=Stream()).get_train_dataloader()
expected, observed = [2], [len(batch["input"]) for batch in loader]
print("batch sizes: expected", expected, "observed", observed)
assert observed == expected
