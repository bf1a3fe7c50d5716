"""accelerate-abandoned-inner-loader: a break from an inner loader drops the last update."""

from accelerate import Accelerator
from torch.utils.data import DataLoader


def updates(peek):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    outer, inner = accelerator.prepare(DataLoader(range(3)), DataLoader(range(3)))
    for _ in outer:
        with accelerator.accumulate():
            yield accelerator.sync_gradients
        for _ in inner:
            if peek:
                break


expected, observed = list(updates(peek=False)), list(updates(peek=True))
print("expected", expected, "observed", observed)
assert observed == expected
