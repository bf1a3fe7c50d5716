"""accelerate-count-change-miscounts: after the count is set, an update comes too early."""

from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
observed = []
for batches in (2, 3):
    accelerator.gradient_accumulation_steps = batches
    for _ in range(batches):
        with accelerator.accumulate():
            observed.append(accelerator.sync_gradients)
expected = [False, True, False, False, True]
print("expected", expected, "observed", observed)
assert observed == expected
