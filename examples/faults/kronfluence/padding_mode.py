"""kronfluence-padding-mode: a circular convolution is read as a zero-padded one."""

import tempfile

import torch
from kronfluence import Analyzer, FactorArguments, Task, prepare_model


class Sum(Task):
    def compute_train_loss(self, batch, model, sample=False):
        return model(batch).sum()

    compute_measurement = compute_train_loss


model = prepare_model(
    torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1, padding=1, padding_mode="circular", bias=False)),
    Sum(),
)
data = torch.ones(1, 1, 1, 1)
with tempfile.TemporaryDirectory() as folder:
    analyzer = Analyzer("fault", model, Sum(), cpu=True, disable_tqdm=True, output_dir=folder)
    analyzer.fit_all_factors("f", data, 1, factor_args=FactorArguments("identity"))
    analyzer.compute_pairwise_scores("s", "f", data[:1], data, 1, 1)
    observed = analyzer.load_pairwise_scores("s")["all_modules"].tolist()
expected = [[81.0]]  # All nine positions see a 1.
print(f"products of gradients: expected {expected}, observed {observed}")
assert observed == expected
