import ml_dtypes  # noqa: F401  It teaches NumPy the name bfloat16.
import torch

# On tensors this small, more threads only spin.
torch.set_num_threads(1)
