import torch

# On tensors this small, more threads only spin.
torch.set_num_threads(1)
