"""accelerate-dispatcher-skips-too-few: a resumed epoch repeats samples.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

settings = DataLoaderConfiguration(dispatch_batches=True)
accelerator = Accelerator(cpu=True, dataloader_config=settings)
loader = accelerator.prepare(DataLoader(range(8)))
expected = [batch.item() for batch in loader][2:]
observed = [batch.item() for batch in accelerator.skip_first_batches(loader, 2)]
print("expected", expected, "observed", observed)
assert observed == expected
