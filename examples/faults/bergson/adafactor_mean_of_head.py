"""normalization-adafactor-mean-of-head: split heads do not stack to the unsplit gradient."""

import torch
from bergson import AttentionConfig, GradientProcessor
from bergson.collector.gradient_collectors import StreamingGradientCollector
from bergson.gradients import AdafactorNormalizer


def collect(heads):
    model = torch.nn.Sequential(torch.nn.Linear(1, 2, bias=False))
    model.device = torch.device("cpu")
    normalizer = AdafactorNormalizer(row=torch.tensor([1.0, 7.0]), col=torch.ones(1))
    processor = GradientProcessor(normalizers={"0": normalizer})
    with StreamingGradientCollector(
        model=model, processor=processor, attention_cfgs=heads, dtype=torch.float32
    ) as collector:
        model(torch.ones(1, 1, 1, requires_grad=True)).sum().backward()
    return torch.cat([rows[0].flatten() for _, rows in sorted(collector.mod_grads.items())])


expected = collect({})
observed = collect({"0": AttentionConfig(num_heads=2, head_size=1, head_dim=2)})
print("expected", expected, "observed", observed)
assert torch.allclose(observed, expected)
