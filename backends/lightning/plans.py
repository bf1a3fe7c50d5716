"""For each operation: the batches that a Trainer gets, and the outputs that its hooks record."""

from typing import Any

from gradoracle.backends import Context
from gradoracle.backends.kit.probe import Probe, inputs_of, observed, probe_for
from gradoracle.backends.kit.tensors import snapshot, to_tensor
from gradoracle.backends.kit.window import other_inputs
from gradoracle.cases.window import Place, Work

Window = list[Place]


class Plan:
    """The recording methods get the running `LightningModule`."""

    def __init__(self, case: Any, context: Context) -> None:
        self.case, self.context = case, context
        self.outputs: dict[str, Any] = {}
        self.witnesses: dict[str, Any] = {}

    def new_model(self) -> Any:
        """In float32, as users build it. The precision plugin converts it."""
        return probe_for(self.case, self.context, "float32")

    def windows(self) -> list[Window]:
        return [
            [(step, n) for n in range(len(each))] for step, each in enumerate(self.case.windows)
        ]

    def microbatches_in(self, window: int) -> int:
        return int(self.case.microbatches)

    def epochs(self) -> list[list[int]]:
        """The numbers of each one's windows."""
        epochs: list[list[int]] = []
        for window in range(len(self.windows())):
            if not window or self._starts_epoch(window):
                epochs.append([])
            epochs[-1].append(window)
        return epochs

    def inputs(self, model: Any, place: Place, batch: Any) -> Any:
        return inputs_of(self.case.windows[place[0]][place[1]], self.case, self.context)

    def work_at(self, place: Place, *, before_update: bool) -> list[Work]:
        return []

    def after_backward(self, module: Any, place: Place) -> None:
        pass

    def before_clipping(self, module: Any, place: Place, scale: float = 1.0) -> None:
        """`scale` is the loss scale that the gradients still carry."""

    def after_batch(self, module: Any, place: Place, *, ends_window: bool) -> None:
        pass

    def _starts_epoch(self, window: int) -> bool:
        """The Trainer changes K between epochs only."""
        changes = self.microbatches_in(window) != self.microbatches_in(window - 1)
        return changes or bool(self.case.options.get("epoch_for_each_window"))


class Windows(Plan):
    def microbatches_in(self, window: int) -> int:
        return int(self.case.microbatches_in(window))

    def work_at(self, place: Place, *, before_update: bool) -> list[Work]:
        return list(self.case.work_at(place, before_update=before_update))

    def other_inputs(self) -> Any:
        return other_inputs(self.case.shapes, self.case.dtype, self.context)

    def after_backward(self, module: Any, place: Place) -> None:
        step, position = place
        synced = self.case.syncs(position, len(self.case.windows[step]))
        if self.case.inspect:
            name = f"{'synced' if synced else 'local'}/{self._name(place)}"
            self.outputs |= observed(name, module.gradients())

    def after_batch(self, module: Any, place: Place, *, ends_window: bool) -> None:
        self.outputs |= observed(f"weight/{self._name(place)}", module.network.weights)
        self.outputs[f"lr/{self._name(place)}"] = module.trainer.optimizers[0].param_groups[0]["lr"]

    def _name(self, place: Place) -> str:
        return "step{}/micro{}".format(*place)


class OverLoader(Windows):
    def new_model(self) -> Any:
        return Probe([self.case.samples.shape[1:]], "float32", self.context)

    def windows(self) -> list[Window]:
        return list(filter(None, self.case.places()))

    def inputs(self, model: Any, place: Place, batch: Any) -> Any:
        self.witnesses[f"samples/{self._name(place)}"] = snapshot(batch)
        return [to_tensor(self.case.samples, self.case.dtype, self.context)[batch].sum(0)]

    def other_inputs(self) -> Any:
        return other_inputs([self.case.samples.shape[1:]], self.case.dtype, self.context)

    def after_backward(self, module: Any, place: Place) -> None:
        self.outputs |= observed(f"held/{self._name(place)}", module.gradients())

    def after_batch(self, module: Any, place: Place, *, ends_window: bool) -> None:
        self.outputs[f"updates/{self._name(place)}"] = module.updated
        super().after_batch(module, place, ends_window=ends_window)

    def _starts_epoch(self, window: int) -> bool:
        return not self.windows()[window][0][1]

    def _name(self, place: Place) -> str:
        return "epoch{}/batch{}".format(*place)


class Clipped(Plan):
    def before_clipping(self, module: Any, place: Place, scale: float = 1.0) -> None:
        case, step = self.case, place[0]
        if case.inspect:
            self._read(module, step, [g if g is None else g / scale for g in module.gradients()])
        if case.clip == "norm" and (norm := module.logged_norm(case.norm_type)) is not None:
            self.outputs[f"norm/step{step}"] = norm / scale

    def after_batch(self, module: Any, place: Place, *, ends_window: bool) -> None:
        if ends_window:
            self.outputs |= observed(f"grad/step{place[0]}", module.gradients())
            self.outputs |= observed(f"weight/step{place[0]}", module.network.weights)
            self.outputs[f"skipped/step{place[0]}"] = not module.updated

    def _read(self, module: Any, step: int, gradients: list[Any]) -> None:
        self.outputs |= observed(f"gradient/step{step}", gradients)


class OfNetwork(Clipped):
    def windows(self) -> list[Window]:
        case = self.case
        return [[(step, n) for n in range(case.microbatches)] for step in range(case.steps)]

    def inputs(self, model: Any, place: Place, batch: Any) -> Any:
        return model.batches(place[0])[place[1]]

    def after_batch(self, module: Any, place: Place, *, ends_window: bool) -> None:
        if ends_window:
            network, skipped = module.network, not module.updated
            self.outputs |= network.after_step(place[0], network.weights, skipped, module.scale())

    def _read(self, module: Any, step: int, gradients: list[Any]) -> None:
        self.outputs |= module.network.named("gradient", step, gradients)
