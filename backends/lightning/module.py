"""The hooks of a `LightningModule`, as its docs tell users to write them.

They are mixed into the class of whichever package the case names. Hooks take `*_` for the
arguments that differ between releases.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gradoracle.backends.kit.probe import scheduler_for, sgd
from gradoracle.backends.kit.window import evaluating
from gradoracle.backends.lightning.plans import Plan
from gradoracle.backends.lightning.release import package_for
from gradoracle.backends.lightning.settings import confirm, shard
from gradoracle.cases.window import Place


@dataclass(frozen=True)
class Batch:
    place: Place
    window: int
    ends_window: bool
    """Whether its microbatch does."""
    trains: bool = True
    """Otherwise `training_step` returns None."""
    ends_microbatch: bool = True


class Automatic:
    trainer: Any
    clip_gradients: Any

    def __init__(self, plan: Any, epochs: list[list[Batch]], folder: Path | None) -> None:
        super().__init__()
        self.plan: Any = plan
        self.network: Any = plan.new_model()
        self.updated = False
        """Whether an optimizer has stepped in this batch."""
        self.resume_from: Path | None = None
        self._case, self._epochs, self._folder = plan.case, epochs, folder
        self._batch = epochs[0][0]
        self._saves_at_epoch_end = False

    @classmethod
    def takes_several_optimizers(cls, plan: Plan) -> bool:
        return False

    def gradients(self) -> list[Any]:
        return [weight.grad for weight in self.network.weights]

    def scale(self) -> float:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return float(scaler.get_scale()) if scaler else 1.0

    def logged_norm(self, norm_type: float) -> float | None:
        if isinstance(self, Sharding):
            return None
        norms = package_for(self._case).trainer.utilities.grad_norm(self.network, norm_type)
        return float(norms[f"grad_{norm_type}_norm_total"])

    def configure_optimizers(self) -> Any:
        case, weights = self._case, self.network.weights
        whole = sgd(self.network, case) if hasattr(case, "groups") else torch.optim.SGD(weights, 1)
        optimizers = [whole]
        if self.takes_several_optimizers(self.plan):
            optimizers = [torch.optim.SGD(g["params"], g["lr"]) for g in whole.param_groups]
        schedulers = [scheduler_for(each, getattr(case, "scheduled", False)) for each in optimizers]
        for each in optimizers:
            each.register_step_post_hook(lambda *_: setattr(self, "updated", True))
        return optimizers, [{"scheduler": each, "interval": "step"} for each in schedulers]

    def on_train_start(self) -> None:
        strategy = self.trainer.strategy
        confirm(strategy, strategy.model, self.network.weights, self._case, self.plan.context)
        self.trainer.limit_val_batches = 0

    def on_train_batch_start(self, batch: Any, batch_idx: int, *_: Any) -> None:
        self._batch, self.updated = self._epochs[self.trainer.current_epoch][batch_idx], False

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        if not self._batch.trains:
            return None
        loss = self.network(self.plan.inputs(self.network, self._batch.place, batch))
        # The Trainer's divisor also counts the batches that return None.
        loss = loss * (1 if all(each.trains for each in self._epochs[0]) else 2)
        as_dict = self._case.options.get("returns_dict")
        return {"loss": loss, "also_logged": loss.detach()} if as_dict else loss

    def on_after_backward(self) -> None:
        self._after_backward()

    def on_before_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        self.plan.before_clipping(self, self._batch.place)

    def on_train_batch_end(self, *_: Any) -> None:
        batch = self._batch
        work = self.plan.work_at(batch.place, before_update=False) if batch.ends_microbatch else []
        if batch.ends_microbatch:
            self.plan.after_batch(self, batch.place, ends_window=batch.ends_window)
        # The Trainer is set to validate after every batch. This lets it, where the case asks.
        self.trainer.limit_val_batches = int("evaluation" in work)
        self._do([each for each in work if each in ("logging", "saving")])
        # Only once, since a release may run this batch again after resuming.
        if "resuming" in work and not self.trainer.ckpt_path:
            self._saves_at_epoch_end = batch is self._epochs[self.trainer.current_epoch][-1]
            if not self._saves_at_epoch_end:
                self._stop_at_checkpoint()

    def on_train_epoch_end(self) -> None:
        if self._saves_at_epoch_end:
            self._stop_at_checkpoint()

    def _after_backward(self) -> None:
        self._do(self.plan.work_at(self._batch.place, before_update=True))
        self.plan.after_backward(self, self._batch.place)

    def _do(self, work: list[str]) -> None:
        for kind in work:
            if kind == "evaluation":
                with evaluating(self.network):
                    self.network(self.plan.other_inputs())
            elif kind == "logging":
                package_for(self._case).trainer.utilities.grad_norm(self.network, 2)
            else:
                self._save("saved")

    def _save(self, name: str) -> Path:
        assert self._folder is not None
        self.trainer.save_checkpoint(path := self._folder / f"{name}.ckpt")
        return path

    def _stop_at_checkpoint(self) -> None:
        self.resume_from = self._save("resumed")
        self.trainer.should_stop, self.trainer.limit_val_batches = True, 0

    def _clip(self, optimizer: Any) -> None:
        case = self._case
        if getattr(case, "clip", "none") == "none":
            return
        if case.clip == "norm" and case.norm_type != 2:
            # Lightning knows the 2-norm only, and its docs leave the others to the hook.
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), case.limit, case.norm_type)
        else:
            self.clip_gradients(optimizer, case.limit, case.clip)


class Manual(Automatic):
    """With `automatic_optimization` off, accumulating and clipping are in `training_step`."""

    optimizers: Any
    lr_schedulers: Any
    manual_backward: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.automatic_optimization = False

    @classmethod
    def takes_several_optimizers(cls, plan: Plan) -> bool:
        """`clip_gradients` sees one optimizer, so a norm over all weights needs them in one."""
        asked = plan.case.options.get("optimizers") in ("several", "toggled")
        return asked and getattr(plan.case, "clip", None) != "norm"

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        case, (_, position) = self._case, self._batch.place
        optimizers = _as_list(self.optimizers())
        for optimizer in optimizers if position == 0 else ():
            optimizer.zero_grad()
        inputs = self.plan.inputs(self.network, self._batch.place, batch)
        syncs = self._batch.ends_window or position in getattr(case, "early_syncs", ())
        # A pass in which an optimizer's weights are all unused would have no gradient.
        toggles = case.options.get("optimizers") == "toggled"
        for optimizer in (
            optimizers if toggles and "unused-parameter" not in case.traits else [None]
        ):
            self._backward(inputs, optimizer, syncs)
        self._after_backward()
        if self._batch.ends_window:
            self._step(optimizers)

    def on_after_backward(self) -> None:
        pass

    def on_before_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        if not self._clips_in_step():
            if len(self.trainer.optimizers) == 1:
                self.plan.before_clipping(self, self._batch.place)
            self._clip(optimizer)

    def _backward(self, inputs: Any, toggled: Any, syncs: bool) -> None:
        shares, loss = getattr(self._case, "shares", (1.0,)), None
        count = self.plan.microbatches_in(self._batch.window)
        one_forward = getattr(self._case, "one_forward", False)
        for part, share in enumerate(shares, 1):
            last = part == len(shares)
            with self._syncing(toggled, syncs and last):
                loss = loss if one_forward and loss is not None else self.network(inputs)
                keep = one_forward and not last
                self.manual_backward(loss * share / count, retain_graph=keep)

    def _syncing(self, toggled: Any, syncs: bool) -> Any:
        if toggled:
            return toggled.toggle_model(sync_grad=syncs)
        blocks = not syncs and self.plan.context.world_size > 1
        return self.trainer.strategy.block_backward_sync() if blocks else nullcontext()

    def _step(self, optimizers: list[Any]) -> None:
        if self._clips_in_step() or len(optimizers) > 1:
            self.plan.before_clipping(self, self._batch.place, self.scale())
        for optimizer, scheduler in zip(optimizers, _as_list(self.lr_schedulers()), strict=True):
            if self._clips_in_step():
                self._clip(optimizer)
            optimizer.step()
            scheduler.step()

    def _clips_in_step(self) -> bool:
        """torch's own clipping there would see the loss scale by the user's mistake."""
        case = self._case
        return bool(case.options.get("clip_in") == "training_step" and case.norm_type == 2)


class Validating:
    plan: Any
    network: Any

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.network(self.plan.other_inputs())


class ClippingInHook:
    _clip: Any

    def configure_gradient_clipping(self, optimizer: Any, *_: Any, **__: Any) -> None:
        self._clip(optimizer)


class Sharding:
    plan: Any
    network: Any
    device_mesh: Any

    def configure_model(self) -> None:
        shard(self.network, self.device_mesh, self.plan.case)


def _as_list(one_or_several: Any) -> list[Any]:
    return one_or_several if isinstance(one_or_several, list) else [one_or_several]
