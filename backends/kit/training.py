"""What a trainer is handed, with hooks that record the outputs whichever way it loops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from gradoracle.backends.kit import repeated
from gradoracle.backends.kit.language import LanguageModel
from gradoracle.backends.kit.probe import (
    Probe,
    inputs_of,
    observed,
    probe_for,
    scheduler_for,
    sgd_or_several,
)
from gradoracle.backends.kit.tensors import snapshot, to_tensor, torch_dtype
from gradoracle.backends.kit.window import members, other_inputs
from gradoracle.backends.protocol import Context
from gradoracle.cases import Observation
from gradoracle.cases.accumulation import AccumulationCase, LoaderCase, TokenCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.network_steps import NetworkStepsCase
from gradoracle.cases.real_size import RepeatedClipCase
from gradoracle.cases.window import Place, Work


class Training:
    """Train `model` on `loader` with `optimizer` and `scheduler`, and return `observation()`."""

    def __init__(self, case: Any, model: Any, optimizer: Any, loader: DataLoader[Any]) -> None:
        self.model, self.optimizer, self.loader = model, optimizer, loader
        self.scheduler = scheduler_for(optimizer, getattr(case, "scheduled", False))
        self._case = case
        self._outputs: dict[str, Any] = {}
        self._witnesses: dict[str, Any] = {}
        self._batch, self._updates = -1, 0
        self._recorded = -1  # The last batch before resuming.
        self._updated = self._aside = False
        model.register_forward_pre_hook(self._next_batch, with_kwargs=True)
        # After the step, since a trainer may run the last backward inside it, as a closure.
        members(optimizer)[-1].register_step_post_hook(self._stepped)

    def record(self, output: str, value: Any = None) -> None:
        """Add an output of the current step that no hook can see; by default, the gradients."""
        if value is not None:
            self._outputs[self._at_step(output)] = snapshot(value)
        elif self._case.inspect:
            self._outputs |= self._each(output, self._gradients())

    def observation(self) -> Observation:
        self._end_batch()
        return Observation(self._outputs, self._witnesses)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A forward in here is no new batch. Nor is one in eval mode under `no_grad`."""
        self._aside = True
        yield
        self._aside = False

    def resumed(self, context: Context) -> "Training":
        """Fresh objects to load a checkpoint into. They add to this record, from the next batch."""
        fresh = training(self._case, context)
        self._end_batch()
        fresh._outputs, fresh._witnesses = self._outputs, self._witnesses
        fresh._batch = fresh._recorded = self._batch
        fresh._updates = self._updates
        return fresh

    def _end_batch(self) -> None:
        if self._batch > self._recorded:
            self._after_batch()

    def _next_batch(self, model: nn.Module, arguments: Any, named: Any) -> None:
        if self._aside or not (model.training or torch.is_grad_enabled()):
            return
        self._end_batch()
        self._batch, self._updated = self._batch + 1, False
        self._on_batch([*arguments, *named.values()][0])

    def _stepped(self, *_: Any) -> None:
        self._after_update()
        self._updates, self._updated = self._updates + 1, True

    def _on_batch(self, batch: Any) -> None:
        pass

    def _after_update(self) -> None:
        pass

    def _after_batch(self) -> None:
        pass

    def _at_step(self, output: str) -> str:
        return f"{output}/step{self._updates}"

    def _each(self, output: str, tensors: list[Any]) -> dict[str, Any]:
        return observed(self._at_step(output), tensors)

    def _gradients(self) -> list[Any]:
        return [weight.grad for weight in self.model.weights]


class _EachBatch(Training):
    """Weights, the rate and the gradient are outputs of every batch."""

    def work_due(self, *, before_update: bool) -> list[Work]:
        """What the case asks for after the latest batch."""
        return list(self._case.work_at(self._position(), before_update=before_update))

    def other_batch(self, context: Context) -> Any:
        """For an evaluation, or a forward with no backward."""
        return other_inputs(self._case.shapes, self._case.dtype, context)

    def _position(self) -> Place:
        places: list[Place] = [place for window in self._case.places() for place in window]
        return places[min(self._batch, len(places) - 1)]

    def _after_update(self) -> None:
        self._record_gradients()

    def _after_batch(self) -> None:
        if not self._updated:
            self._record_gradients()
        self._outputs |= observed(f"weight/{self._place()}", self.model.weights)
        self._outputs[f"lr/{self._place()}"] = self.optimizer.param_groups[0]["lr"]

    def _record_gradients(self) -> None:
        case = self._case
        step, position = self._position()
        if case.inspect:
            name = "synced" if case.syncs(position, len(case.windows[step])) else "local"
            self._outputs |= observed(f"{name}/{self._place()}", self._gradients())

    def _place(self) -> str:
        return "step{}/micro{}".format(*self._position())


class _OverLoader(_EachBatch):
    def other_batch(self, context: Context) -> Any:
        return torch.zeros(2, dtype=torch.int64, device=context.device)

    def _on_batch(self, batch: Any) -> None:
        self._witnesses[f"samples/{self._place()}"] = snapshot(batch)

    def _after_batch(self) -> None:
        self._outputs[f"updates/{self._place()}"] = self._updated
        super()._after_batch()

    def _record_gradients(self) -> None:
        self._outputs |= observed(f"held/{self._place()}", self._gradients())

    def _place(self) -> str:
        return _in_epochs(self._case, self._batch)


class _Clipped(Training):
    def _after_update(self) -> None:
        self._outputs |= self._each("grad", self._gradients())
        self._outputs |= self._each("weight", self.model.weights)
        self.record("skipped", False)


class _Repeated(Training):
    def _after_update(self) -> None:
        self._outputs |= repeated.Vectors(self._case.axes).outputs("weight", self.model.weights)

    def _at_step(self, output: str) -> str:
        return output


class _Network(Training):
    def _after_update(self) -> None:
        self._outputs |= self.model.after_step(self._updates, self.model.weights, False, 1.0)

    def _each(self, output: str, tensors: list[Any]) -> dict[str, Any]:
        return dict(self.model.named(output, self._updates, tensors))


class _Tokens(Training):
    def _on_batch(self, batch: Any) -> None:
        place = _in_epochs(self._case, self._batch)
        self._witnesses[f"samples/{place}"] = snapshot(batch[:, 0])

        def witness(head: nn.Module, arguments: Any, logits: torch.Tensor) -> None:
            seen = {f"hidden/{place}": arguments[0], f"logits/{place}": logits}
            self._witnesses |= {name: snapshot(values) for name, values in seen.items()}
            hook.remove()

        hook = self.model.head.register_forward_hook(witness)

    def _after_update(self) -> None:
        head, rate = self.model.head.weight, self.optimizer.param_groups[0]["lr"]
        seen = {"gradient": head.grad, "weight": head, "lr": rate}
        self._outputs |= {f"{name}/update{self._updates}": snapshot(v) for name, v in seen.items()}
        self._outputs["updates"] = self._updates + 1


class _SampleProbe(Probe):
    """Called with the numbers of some samples."""

    def __init__(self, case: LoaderCase, context: Context) -> None:
        super().__init__([case.samples.shape[1:]], case.dtype, context)
        self._samples = to_tensor(case.samples, case.dtype, context)

    def forward(self, rows: Any) -> torch.Tensor:
        return super().forward([self._samples[rows].sum(0)])


TrainingCase = (
    AccumulationCase
    | ClippedStepsCase
    | NetworkStepsCase
    | RepeatedClipCase
    | LoaderCase
    | TokenCase
)


def training(case: TrainingCase, context: Context) -> Training:
    """The model, optimizer, scheduler and loader of a case that trains, without a loss scaler."""
    model: Any
    if isinstance(case, LoaderCase):
        model = _SampleProbe(case, context)
        return _OverLoader(
            case, model, _sgd(model.weights), _batched(case, range(len(case.samples)))
        )
    if isinstance(case, TokenCase):
        model = LanguageModel(case.vocabulary, 2, 8, 8, 1, gated=False).requires_grad_(False)
        nn.init.zeros_(model.to(context.device, torch_dtype(case.weight_dtype)).head.weight)
        tokens, labels = (to_tensor(each, "int64", context) for each in (case.tokens, case.labels))
        rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
        return _Tokens(
            case, model, _sgd([model.head.weight.requires_grad_()]), _batched(case, rows)
        )
    if isinstance(case, RepeatedClipCase):
        repeated.require_room(case, context, 28)
        model = repeated.large_probe(case, context)
        large = [repeated.gradients_of(case, context, k) for k in range(case.microbatches)]
        return _Repeated(case, model, _sgd(model.weights), _as_given(large))
    model = probe_for(case, context)
    if isinstance(case, NetworkStepsCase):
        batches = [batch for step in range(case.steps) for batch in model.batches(step)]
        return _Network(case, model, sgd_or_several(model, case), _as_given(batches))
    batches = [inputs_of(microbatch, case, context) for microbatch in case.all_microbatches()]
    kind = _Clipped if isinstance(case, ClippedStepsCase) else _EachBatch
    return kind(case, model, sgd_or_several(model, case), _as_given(batches))


def _sgd(weights: list[Any]) -> torch.optim.SGD:
    return torch.optim.SGD(weights, lr=1.0)


def _as_given(batches: Any) -> DataLoader[Any]:
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def _batched(case: LoaderCase | TokenCase, rows: Sequence[Any]) -> DataLoader[Any]:
    dataset: Any = rows
    return DataLoader(dataset, case.batch_size, drop_last=case.drop_last)


def _in_epochs(case: LoaderCase | TokenCase, batch: int) -> str:
    abandoned = getattr(case, "abandon_after", None)
    if abandoned is not None and batch > abandoned:
        batch += case.batches_per_epoch - abandoned - 1
    return "epoch{}/batch{}".format(*divmod(batch, case.batches_per_epoch))
