"""`Trainer.fit`, with the module, data and arguments that a case asks for."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gradoracle.backends import Context
from gradoracle.backends.kit.window import shared_folder, wait_for_ranks
from gradoracle.backends.lightning import module as hooks
from gradoracle.backends.lightning import plans
from gradoracle.backends.lightning.module import Batch
from gradoracle.backends.lightning.release import package_for
from gradoracle.backends.lightning.settings import (
    loader_over,
    notes_for,
    reusing_meshes,
    settings_for,
)
from gradoracle.cases import Observation, Variant

_PLANS = {
    "accumulate": plans.Windows,
    "accumulate_over_loader": plans.OverLoader,
    "clipped_steps": plans.Clipped,
    "network_steps": plans.OfNetwork,
}
_MANUAL_HOOKS = ("training_step", "on_before_optimizer_step")
_QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def trainer_variant(
    name: str, operation: str, *, manual: bool = False, sharded: bool = False, **facts: Any
) -> Variant:
    def run(case: Any, context: Context) -> Observation:
        return _Fit(_PLANS[operation](case, context), manual, sharded).observe()

    usual: dict[str, Any] = {"max_ranks": None, "cost": "medium"}
    return Variant(name=name, operation=operation, run=run, **usual | facts)


class _Stream(IterableDataset[int]):
    """It has no length, so the Trainer must look ahead for the epoch's end."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self._count))


class _Fit:
    def __init__(self, plan: plans.Plan, manual: bool, sharded: bool) -> None:
        self._plan, self._case, self._sharded = plan, plan.case, sharded
        self._root = package_for(plan.case).trainer
        self._work = {each.work for each in getattr(plan.case, "interruptions", ())}
        options = plan.case.options
        self._manual = manual or options.get("clip_in") in _MANUAL_HOOKS
        # Apart from resuming, so that a failure in either has one cause.
        may_skip = not self._manual and "resuming" not in self._work
        self._skipping = options.get("returns_none") if may_skip else None
        self._epochs = [[b for w in windows for b in self._batches(w)] for windows in plan.epochs()]

    def observe(self) -> Observation:
        plan, saves = self._plan, self._work & {"saving", "resuming"}
        with shared_folder(plan.context) if saves else nullcontext() as folder:
            if checkpoint := self._fit(folder, None):
                wait_for_ranks(plan.context)
                self._fit(folder, checkpoint)
        return Observation(
            plan.outputs, plan.witnesses, notes_for(self._case, sharded=self._sharded)
        )

    def _fit(self, folder: Path | None, checkpoint: Path | None) -> Any:
        """With fresh objects. Returns the checkpoint at which it stopped, if it did."""
        module = _mixed(*self._hooks(), self._root.LightningModule)(
            self._plan, self._epochs, folder
        )
        trainer = self._root.Trainer(**self._arguments())
        module.train_dataloader = lambda: self._loader(trainer.current_epoch)
        if "evaluation" in self._work:
            module.val_dataloader = lambda: self._sized(1)
        with reusing_meshes():
            trainer.fit(module, ckpt_path=checkpoint and str(checkpoint))
        return module.resume_from

    def _batches(self, window: int) -> Iterator[Batch]:
        places = self._plan.windows()[window]
        for place in places:
            own = (place, window, place == places[-1])
            if self._skipping == "before":
                yield Batch(*own, trains=False, ends_microbatch=False)
            yield Batch(*own, ends_microbatch=self._skipping != "after")
            if self._skipping == "after":
                yield Batch(*own, trains=False)

    def _hooks(self) -> Iterator[type]:
        yield hooks.Manual if self._manual else hooks.Automatic
        if "evaluation" in self._work:
            yield hooks.Validating
        if self._clips_in_hook():
            yield hooks.ClippingInHook
        if self._sharded:
            yield hooks.Sharding

    def _clips_in_hook(self) -> bool:
        asked = self._case.options.get("clip_in") == "configure_gradient_clipping"
        return not self._manual and (asked or getattr(self._case, "norm_type", 2) != 2)

    def _arguments(self) -> dict[str, Any]:
        case, context = self._case, self._plan.context
        arguments: dict[str, Any] = dict.fromkeys(_QUIET, False) | {
            "max_epochs": len(self._epochs),
            "reload_dataloaders_every_n_epochs": int(len(set(map(len, self._epochs))) > 1),
            "num_sanity_val_steps": int(bool(case.options.get("sanity_check"))),
            "val_check_interval": 1 if "evaluation" in self._work else 1.0,
        }
        if not self._manual:
            arguments |= self._accumulation()
            if getattr(case, "clip", "none") != "none" and not self._clips_in_hook():
                arguments |= {"gradient_clip_val": case.limit, "gradient_clip_algorithm": case.clip}
        sharded = self._sharded and self._root.strategies.ModelParallelStrategy(
            context.world_size, 1, bool(case.options.get("save_distributed_checkpoint"))
        )
        toggles = self._manual and case.options.get("optimizers") == "toggled"
        return arguments | settings_for(
            self._root, case, context, find_unused=toggles, sharded=sharded
        )

    def _accumulation(self) -> dict[str, Any]:
        each = 2 if self._skipping else 1
        counts = [each * self._plan.microbatches_in(epoch[0].window) for epoch in self._epochs]
        if len(set(counts)) == 1 and not self._case.options.get("accumulation_scheduler"):
            return {"accumulate_grad_batches": counts[0]}
        changes = {n: k for n, k in enumerate(counts) if not n or k != counts[n - 1]}
        return {"callbacks": [self._root.callbacks.GradientAccumulationScheduler(changes)]}

    def _loader(self, epoch: int) -> Any:
        if isinstance(self._plan, plans.OverLoader):
            return loader_over(range(self._case.sample_count), self._case, self._plan.context)
        count = len(self._epochs[min(epoch, len(self._epochs) - 1)])
        # Lightning cannot tell where a stream was when it resumes.
        if self._case.options.get("data") == "stream" and "resuming" not in self._work:
            return DataLoader(_Stream(count))
        return self._sized(count)

    def _sized(self, batches: int) -> Any:
        """Only its length matters: the plan has each rank's inputs."""
        rows: Any = range(batches * self._plan.context.world_size)
        return DataLoader(rows)


@cache
def _mixed(*bases: type) -> Any:
    return type("Module", bases, {})
