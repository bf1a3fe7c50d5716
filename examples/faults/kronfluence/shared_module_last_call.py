"""kronfluence-shared-module-last-call: of two calls, a score counts only the last."""

import tempfile

import torch
from kronfluence import Analyzer, FactorArguments, Task, prepare_model


class Sum(Task):
    def compute_train_loss(self, batch, model, sample=False):
        return (model(batch) + model(2 * batch)).sum()

    compute_measurement = compute_train_loss


model = prepare_model(torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)), Sum())
data = torch.ones(1, 1)
with tempfile.TemporaryDirectory() as folder:
    analyzer = Analyzer("fault", model, Sum(), cpu=True, disable_tqdm=True, output_dir=folder)
    analyzer.fit_all_factors(
        "f", data, 1, factor_args=FactorArguments("identity", has_shared_parameters=True)
    )
    analyzer.compute_pairwise_scores("s", "f", data[:1], data, 1, 1)
    observed = analyzer.load_pairwise_scores("s")["all_modules"].tolist()
expected = [[9.0]]  # The gradient is 1 + 2.
print(f"products of gradients: expected {expected}, observed {observed}")
assert observed == expected
