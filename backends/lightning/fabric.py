"""Hand-written loops through `Fabric`."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from gradoracle.backends import Context
from gradoracle.backends.kit.loop import Loop
from gradoracle.backends.kit.probe import probe_for, scheduler_for, sgd_or_several
from gradoracle.backends.kit.training import training
from gradoracle.backends.kit.window import as_one, members
from gradoracle.backends.lightning import settings
from gradoracle.backends.lightning.release import package_for
from gradoracle.cases import Observation
from gradoracle.cases.accumulation import IGNORED_LABEL, TokenCase
from gradoracle.cases.network_steps import AnyStepsCase, NetworkStepsCase


def _launched(case: Any, context: Context, sharded: Any = None) -> Any:
    root = package_for(case).fabric
    fabric = root.Fabric(**settings.settings_for(root, case, context, sharded=sharded))
    with settings.reusing_meshes():
        fabric.launch()
    return fabric


def _syncs_of(case: AnyStepsCase) -> int:
    if isinstance(case, NetworkStepsCase):
        return case.steps
    early = getattr(case, "early_syncs", ())
    return sum(1 + sum(position < len(window) - 1 for position in early) for window in case.windows)


class FabricLoop(Loop):
    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        # In float32, as users build it. The precision plugin converts it.
        super().__init__(case, context, probe_for(case, context, "float32"))
        self.fabric = _launched(case, context, self.sharding())
        if getattr(case, "clip", None) == "norm" and len(members(self.optimizer)) > 1:
            # `clip_gradients` sees one optimizer, so a norm over all weights needs them in one.
            self.optimizer = torch.optim.SGD(self.optimizer.param_groups, lr=1.0)
        self._plain = members(self.optimizer)
        self.model, *wrapped = self.set_up()
        self.optimizer = as_one(wrapped)
        self.scheduler = scheduler_for(as_one(self._plain), getattr(case, "scheduled", False))
        self._syncs_left = _syncs_of(case)
        settings.confirm(self.fabric.strategy, self.model, self.probe.weights, case, context)

    def sharding(self) -> Any:
        return None

    def set_up(self) -> Any:
        if not self.case.options.get("set_up_apart"):
            return self.fabric.setup(self.probe, *self._plain)
        model = self.fabric.setup_module(self.probe)
        return model, *map(self.fabric.setup_optimizers, self._plain)

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        """A pass that syncs is in the context with `enabled=False`, or outside it."""
        self._syncs_left -= sync
        style = self.case.options.get("no_backward_sync")
        if sync and (style == "left-out" or (style == "left-out-at-last" and not self._syncs_left)):
            return nullcontext()
        return self.fabric.no_backward_sync(self.model, enabled=not sync)  # type: ignore[no-any-return]

    def casting(self) -> Any:
        """Outside it, Fabric returns a model's outputs in torch's default dtype."""
        return self.fabric.autocast() if self.case.dtype == "float64" else nullcontext()

    def backward(self, loss: torch.Tensor, **arguments: Any) -> None:
        self.fabric.backward(loss / self.microbatches, **arguments)

    def loss_scale(self) -> float:
        scaler = getattr(self.fabric.strategy.precision, "scaler", None)
        return float(scaler.get_scale()) if scaler else 1.0

    def clip_by_norm(self, limit: float, norm_type: float) -> Any:
        # By default it raises on the overflow that a scaler is there to skip.
        overflows = {"error_if_nonfinite": False} if "non-finite" in self.case.traits else {}
        return self.fabric.clip_gradients(
            self.model, self.optimizer, max_norm=limit, norm_type=norm_type, **overflows
        )

    def clip_by_value(self, limit: float) -> None:
        for optimizer in members(self.optimizer):
            self.fabric.clip_gradients(self.model, optimizer, clip_val=limit)

    def step(self) -> bool:
        calls: list[object] = []
        with ExitStack() as hooks:
            for each in self._plain:
                hooks.enter_context(each.register_step_post_hook(lambda *_: calls.append(True)))
            self.optimizer.step()
        return not calls

    def save(self, folder: Path) -> None:
        self.fabric.save(folder / "state.ckpt", self._state())

    def loaded(self, folder: Path) -> Loop:
        loop = type(self)(self.case, self.context)
        loop.fabric.load(folder / "state.ckpt", loop._state())
        loop._syncs_left = self._syncs_left
        return loop

    def _state(self) -> dict[str, Any]:
        state = {f"optimizer{n}": each for n, each in enumerate(members(self.optimizer))}
        state |= {f"scheduler{n}": each for n, each in enumerate(members(self.scheduler))}
        return state | {"model": self.model}


class ShardedFabricLoop(FabricLoop):
    sees_local = False

    def accumulate(self, case: Any) -> Any:
        return Observation(super().accumulate(case), notes=settings.notes_for(case, sharded=True))

    def clipped_steps(self, case: Any) -> Any:
        outputs = super().clipped_steps(case)
        return Observation(outputs, notes=settings.notes_for(case, sharded=True))

    def sharding(self) -> Any:
        case = self.case
        return package_for(case).fabric.strategies.ModelParallelStrategy(
            lambda model, mesh: settings.shard(model, mesh, case),
            data_parallel_size=self.context.world_size,
            tensor_parallel_size=1,
            save_distributed_checkpoint=bool(case.options.get("save_distributed_checkpoint")),
        )

    def set_up(self) -> Any:
        """Sharding replaces the weights, so the optimizer comes after it."""
        model = self.fabric.setup_module(self.probe)
        self._plain = members(sgd_or_several(self.probe, self.case))
        return model, *map(self.fabric.setup_optimizers, self._plain)


def network_steps(case: NetworkStepsCase, context: Context) -> Observation:
    return Observation(
        FabricLoop(case, context).network_steps(case), notes=settings.notes_for(case)
    )


def token_mean(case: TokenCase, context: Context) -> Observation:
    """Fabric shards the data, adds up the ranks' counts and syncs. The division is the user's."""
    run, fabric = training(case, context), _launched(case, context)
    model, optimizer = fabric.setup(run.model, run.optimizer)
    settings.confirm(fabric.strategy, model, [run.model.head.weight], case, context)
    loader = fabric.setup_dataloaders(settings.loader_over(run.loader.dataset, case, context))
    for _ in range(case.epochs):
        batches = list(loader)
        for start in range(0, len(batches), case.microbatches):
            window = batches[start : start + case.microbatches]
            count: Any = sum((batch["labels"][:, 1:] != IGNORED_LABEL).sum() for batch in window)
            if case.average_across_ranks:
                count = fabric.all_reduce(count, reduce_op="sum").double() / fabric.world_size
            for batch in window:
                with fabric.no_backward_sync(model, enabled=batch is not window[-1]):
                    loss = functional.cross_entropy(
                        model(batch["input_ids"])[:, :-1].flatten(0, 1),
                        batch["labels"][:, 1:].flatten(),
                        reduction="sum",
                        label_smoothing=case.label_smoothing,
                    )
                    fabric.backward(loss / (float(count) or 1))
            optimizer.step()
            run.scheduler.step()
            optimizer.zero_grad()
    return run.observation()
