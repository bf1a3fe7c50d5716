"""galore-reverse-std-at-full-rank: a 1 × 2 gradient cannot be projected back."""

import torch
from galore_torch.galore_projector import GaLoreProjector

gradient = torch.tensor([[3.0, 4.0]])
projector = GaLoreProjector(rank=1, proj_type="reverse_std")
try:
    observed = projector.project_back(projector.project(gradient, 0)).round().tolist()
except RuntimeError as error:
    observed = error
print(f"expected {gradient.tolist()}, observed {observed}")
assert observed == gradient.tolist()
