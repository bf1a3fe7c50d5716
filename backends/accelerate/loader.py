"""`Accelerator.accumulate()` over a prepared dataloader, with DDP or the DeepSpeed plugin."""

import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import DataLoaderConfiguration, GradientAccumulationPlugin
from torch.utils.data import DataLoader, IterableDataset

from gradoracle.backends import Context
from gradoracle.backends.accelerate.accelerator import (
    confirm_distributed,
    new_accelerator,
    require_plugin_packages,
)
from gradoracle.backends.kit.probe import Probe, observed, scheduler_for
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.kit.window import as_one, evaluating, shared_folder
from gradoracle.cases import Observation
from gradoracle.cases.accumulation import LoaderCase
from gradoracle.cases.window import Place, Work

_NAME = "epoch{}/batch{}"

if find_spec("deepspeed"):
    # A broken DeepSpeed is reported by the plugin's own cells, not by all of Accelerate's.
    with suppress(Exception):
        import gradoracle.backends.deepspeed.engine  # noqa: F401


class _Stream(IterableDataset[int]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __iter__(self) -> Any:
        return iter(range(self._count))


class _Training:
    """The objects of one run of a training script."""

    sees_gradients = True

    def __init__(self, case: LoaderCase, context: Context, **arguments: Any) -> None:
        self.case, self.context = case, context
        options = case.options
        split = bool(options.get("split_batches"))
        # Dispatching always pads, and a stream can only be left unpadded by dropping its end.
        dispatch = bool(options.get("dispatch_batches")) and case.even_batches
        streamed = options.get("data") == "stream" and case.even_batches
        # Only a seeded shuffle can be repeated, as skipping into an epoch needs.
        seedable = bool(options.get("use_seedable_sampler")) or "resuming" in case.traits
        torch.manual_seed(0)
        self.accelerator = new_accelerator(
            context,
            gradient_accumulation_plugin=GradientAccumulationPlugin(
                num_steps=case.microbatches,
                adjust_scheduler=bool(options.get("adjust_scheduler", True)),
                sync_each_batch=case.sync_each_batch,
                sync_with_dataloader=case.sync_at_epoch_end,
            ),
            dataloader_config=DataLoaderConfiguration(
                split_batches=split,
                dispatch_batches=dispatch,
                even_batches=case.even_batches,
                use_seedable_sampler=seedable,
            ),
            step_scheduler_with_optimizer=options.get("step_scheduler_with_optimizer", True),
            **arguments,
        )
        dataset: Any = _Stream(case.sample_count) if streamed else range(case.sample_count)
        size = case.batch_size * (context.world_size if split else 1)
        loader = DataLoader(
            dataset, size, shuffle=options.get("data") == "shuffled", drop_last=case.drop_last
        )
        # Several models share out the weight's elements, and each has its own optimizer.
        samples = to_tensor(case.samples, case.dtype, context)
        self._samples = samples.chunk(2 if options.get("several_models") else 1, dim=1)
        self.probes = [Probe([each.shape[1:]], case.dtype, context) for each in self._samples]
        optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in self.probes]
        schedulers = [scheduler_for(each, case.scheduled) for each in optimizers]
        self.loader, *prepared = self.accelerator.prepare(
            loader, *self.probes, *optimizers, *schedulers
        )
        count = len(self.probes)
        self.models = prepared[:count]
        self.optimizer, self._scheduler = as_one(prepared[count:-count]), as_one(prepared[-count:])
        other: Any = range(3 * size * context.world_size)
        self.inner, self._held_out = (
            self.accelerator.prepare_data_loader(DataLoader(other, size)) for _ in range(2)
        )
        self.confirm()

    def confirm(self) -> None:
        for model in self.models:
            confirm_distributed(model, self.context)

    def close(self) -> None:
        pass

    def weight(self) -> torch.Tensor:
        return torch.cat([each.weights[0] for each in self.probes])

    def gradient(self) -> torch.Tensor | None:
        held = [each.weights[0].grad for each in self.probes]
        return None if any(each is None for each in held) else torch.cat(held)

    def loss(self, rows: Any) -> Any:
        pairs = zip(self.models, self._samples, strict=True)
        return sum(model([samples[rows].sum(0)]) for model, samples in pairs)

    def train(self, batch: Any, place: Place) -> dict[str, Any]:
        accelerator, at = self.accelerator, _NAME.format(*place)
        with accelerator.accumulate(*self.models):
            accelerator.backward(self.loss(batch))
            for work in self.case.work_at(place, before_update=True):
                self.do(work)
            outputs = observed(f"held/{at}", [self.gradient()]) if self.sees_gradients else {}
            self.optimizer.step()
            if accelerator.step_scheduler_with_optimizer or accelerator.sync_gradients:
                self._scheduler.step()
            self.optimizer.zero_grad()
        return outputs | {f"updates/{at}": accelerator.sync_gradients}

    def do(self, work: Work) -> "_Training":
        """Returns the objects that train on."""
        if work == "evaluation":
            with evaluating(torch.nn.ModuleList(self.models)):
                for batch in self._held_out:
                    self.accelerator.gather_for_metrics(batch)
                    self.loss([0, 0])
        elif work == "idle_forward":
            with self.unsynced():
                self.loss([0, 0])
        elif work == "logging":
            # The usual way to get the norm without clipping.
            parameters = [each for model in self.models for each in model.parameters()]
            self.accelerator.clip_grad_norm_(parameters, math.inf)
        else:
            with shared_folder(self.context) as folder:
                self.accelerator.save_state(str(folder))
                self.accelerator.wait_for_everyone()
                if work == "resuming" and self.accelerator.sync_gradients:
                    self.close()
                    fresh = type(self)(self.case, self.context)
                    fresh.accelerator.load_state(str(folder))
                    return fresh
        return self

    def unsynced(self) -> ExitStack:
        stack = ExitStack()
        for model in self.models:
            stack.enter_context(self.accelerator.no_sync(model))
        return stack


def _run(training: _Training) -> Observation:
    case = training.case
    outputs: dict[str, Any] = {}
    witnesses = {}
    windows = {place: number for number, window in enumerate(case.places()) for place in window}
    for epoch in range(case.epochs):
        if "resuming" in case.traits:
            training.loader.set_epoch(epoch)
        position, batches = 0, iter(training.loader)
        while (batch := next(batches, None)) is not None:
            place, before = (epoch, position), training
            at = _NAME.format(*place)
            witnesses[f"samples/{at}"] = batch
            count = case.microbatches_in(windows.get(place, len(windows)))
            if training.accelerator.gradient_accumulation_steps != count:
                training.accelerator.gradient_accumulation_steps = count
            outputs |= training.train(batch, place)
            if case.inner_loop and case.inner_loop.after_batch == position:
                for _ in training.inner:
                    if case.inner_loop.ending == "abandoned":
                        break
            for work in case.work_at(place, before_update=False):
                training = training.do(work)
            outputs |= observed(f"weight/{at}", [training.weight()])
            outputs[f"lr/{at}"] = training.optimizer.param_groups[0]["lr"]
            if epoch == 0 and case.abandon_after == position:
                break
            position += 1
            if training is not before:
                if position == case.batches_per_epoch:
                    break
                training.loader.set_epoch(epoch)
                batches = iter(training.accelerator.skip_first_batches(training.loader, position))
    training.close()
    return Observation(outputs, witnesses)


def accumulate_with_ddp(case: LoaderCase, context: Context) -> Observation:
    return _run(_Training(case, context))


def require_deepspeed(context: Context) -> None:
    require_plugin_packages()
    from gradoracle.backends.deepspeed.engine import join

    join()


class _EngineTraining(_Training):
    sees_gradients = False

    def __init__(self, case: LoaderCase, context: Context) -> None:
        self.engines = import_module("gradoracle.backends.deepspeed.engine")
        config = self.engines.base_config(case.dtype, context, microbatches=case.microbatches)
        if case.options.get("offload"):
            self.engines.offload_optimizer(config)
        super().__init__(case, context, deepspeed=config)

    def confirm(self) -> None:
        if not isinstance(self.models[0], self.engines.deepspeed.DeepSpeedEngine):
            prepared = type(self.models[0]).__name__
            raise RuntimeError(f"Accelerate prepared a {prepared}, not a DeepSpeed engine")

    def close(self) -> None:
        self.models[0].destroy()

    def weight(self) -> Any:
        return self.engines.full_weights(self.probes[0].weights)[0]

    def unsynced(self) -> ExitStack:
        return ExitStack()  # An engine's forward prepares no reduction.


def accumulate_with_deepspeed(case: LoaderCase, context: Context) -> Observation:
    training = _EngineTraining(case, context)
    return replace(_run(training), notes=training.engines.notes(case.dtype))
