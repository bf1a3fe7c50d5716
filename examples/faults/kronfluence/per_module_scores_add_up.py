"""kronfluence-per-module-scores-add-up: each batch's scores include those before it."""

import tempfile

import torch
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model


class Sum(Task):
    enable_post_process_per_sample_gradient = True

    def compute_train_loss(self, batch, model, sample=False):
        return model(batch).sum()

    compute_measurement = compute_train_loss


model = prepare_model(torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)), Sum())
data = torch.ones(3, 1)
with tempfile.TemporaryDirectory() as folder:
    analyzer = Analyzer("fault", model, Sum(), cpu=True, disable_tqdm=True, output_dir=folder)
    analyzer.fit_all_factors("f", data, 1, factor_args=FactorArguments("identity"))
    analyzer.compute_pairwise_scores(
        "s", "f", data[:1], data, 1, 1, score_args=ScoreArguments(compute_per_module_scores=True)
    )
    observed = analyzer.load_pairwise_scores("s")["0"].tolist()
expected = [[1.0, 1.0, 1.0]]
print(f"products of gradients: expected {expected}, observed {observed}")
assert observed == expected
