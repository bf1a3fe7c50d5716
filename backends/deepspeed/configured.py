"""The plainest training loop, on an engine with a user's settings, for `check-config`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.engine import base_config, deepspeed, join, notes
from gradoracle.backends.deepspeed.settings import CONFIG_VARIANT, write_settings
from gradoracle.backends.deepspeed.steps import Session, SgdAsFusedAdam
from gradoracle.backends.kit.probe import Inputs, Probe, inputs_of, observed, probe_for, sgd
from gradoracle.backends.library import library
from gradoracle.cases import Observation, Variant
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.training import StepsCase
from gradoracle.errors import Unsupported
from gradoracle.names import ZERO_STAGES

Train = Callable[[Inputs, bool], None]
"""Runs one microbatch, given whether it is the last of its window."""
Start = Callable[[Probe, Any, dict[str, Any], Context], tuple[Any, Train]]
"""From a model, its optimizer and a config to the engine, and the way to train it."""

_OUT_OF_REACH = 2.0**30
_REFUSALS = (
    AssertionError,
    NotImplementedError,
    ValueError,
    deepspeed.runtime.config.DeepSpeedConfigError,
)


def _clipped_steps(start: Start, case: ClippedStepsCase, context: Context) -> Observation:
    outputs: dict[str, Any] = {}
    limit = case.limit if case.clip == "norm" else 0.0
    with _training(start, case, context, limit) as (session, train):
        witnesses = session.owners()
        for step, window in enumerate(case.windows):
            skipped_before = session.engine.skipped_steps
            for count, microbatch in enumerate(window, 1):
                train(inputs_of(microbatch, case, context), count == len(window))
            outputs |= session.after_step(step, skipped_before)
            witnesses[f"loss_scale/step{step}"] = session.loss_scale
    return Observation(outputs, witnesses, notes(case.dtype))


def _accumulate(start: Start, case: AccumulationCase, context: Context) -> Observation:
    outputs: dict[str, Any] = {}
    # This operation does not clip, but the engine should take the path on which it would.
    limit = _OUT_OF_REACH if case.options.get("clips") else 0.0
    with _training(start, case, context, limit) as (session, train):
        witnesses = session.owners()
        for step, window in enumerate(case.windows):
            for position, microbatch in enumerate(window):
                train(inputs_of(microbatch, case, context), position == len(window) - 1)
                outputs |= observed(f"weight/step{step}/micro{position}", session.weights())
                outputs[f"lr/step{step}/micro{position}"] = session.engine.get_lr()[0]
    return Observation(outputs, witnesses, notes(case.dtype))


@contextmanager
def _training(
    start: Start, case: StepsCase, context: Context, limit: float
) -> Iterator[tuple[Session, Train]]:
    config = base_config(
        case.dtype, context, microbatches=case.microbatches, loss_scale=case.loss_scale
    )
    config["gradient_clipping"] = limit
    write_settings(config, case.options)
    if (scaling := case.options.get("loss_scaling", "static")) != "static":
        config["fp16"] |= {
            "loss_scale": 0,
            "initial_scale_power": round(math.log2(case.loss_scale)),
            "loss_scale_window": 1 if scaling == "growing" else 10**9,
        }
    probe = probe_for(case, context)
    optimizer: Any = sgd(probe, case)
    if case.options.get("fused_adam"):
        optimizer = SgdAsFusedAdam(optimizer.param_groups)
    join()
    try:
        engine, train = start(probe, optimizer, config, context)
    except _REFUSALS as error:
        cause = " ".join(str(error).partition("For further information")[0].split())
        raise Unsupported(f"the library refuses these settings: {cause}") from error
    yield Session(engine, probe), train
    engine.destroy()


def _start(
    probe: Probe, optimizer: Any, config: dict[str, Any], context: Context
) -> tuple[Any, Train]:
    engine, *_ = deepspeed.initialize(model=probe, optimizer=optimizer, config=config)
    counts = config.get("managed_gradient_accumulation", True)

    def train(inputs: Inputs, last: bool) -> None:
        engine.backward(engine(inputs))
        if counts or last:
            engine.step()

    return engine, train


def configured_backend(name: str, start: Start) -> SimpleNamespace:
    variants = []
    for stage in ZERO_STAGES:
        for dtype in ("float32", "bfloat16", "float16"):
            unobserved = {"grad": "the engine clips inside its step"}
            if (stage, dtype) == (0, "float32"):
                unobserved["norm"] = "stage 0 in float32 reports no norm"
            unread = dict.fromkeys(("gradient", "local", "synced"), "the loop reads no gradient")
            variants += [
                Variant(
                    name=CONFIG_VARIANT,
                    operation=operation,
                    run=partial(run, start),
                    zero_stage=stage,
                    max_ranks=None,
                    dtypes=(dtype,),
                    unobserved=unobserved | unread,
                )
                for operation, run in _OPERATIONS.items()
            ]
    return SimpleNamespace(name=name, version=library(name).version, variants=variants)


_OPERATIONS: dict[str, Callable[..., Observation]] = {
    "clipped_steps": _clipped_steps,
    "accumulate": _accumulate,
}
BACKEND = configured_backend("deepspeed", _start)
