"""The variants of one kind of model parallelism: alone and with replicas, by stage and dtype."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from gradoracle.backends.deepspeed.engine import NO_FLOAT64
from gradoracle.backends.deepspeed.mesh.loop import EngineLoop
from gradoracle.backends.deepspeed.options import Options, config_options
from gradoracle.cases import Only, Variant
from gradoracle.names import DTYPES, ZERO_STAGES

_OFFERS = ("embedding", "tied", "padding_row", "norm", "attention", "grouped_heads", "linear_loss")
# Under it the engine's getter mixes the gradients up, which the data-parallel cells show.
_HIDES_GRADIENTS = "round_robin_gradients"
_SLOW = "other stages and dtypes of this layout stand in for it"


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    axis: str
    loop: type[EngineLoop]
    options: Callable[[int], Options]
    """By ZeRO stage. An option without values takes one of the engine's away."""
    quick: Collection[tuple[int, str]]
    """The stages and dtypes whose clipping `quick` checks on 2 ranks."""
    quick_in_full: tuple[int, str] | None = None
    """For a layout's main variant, one more with which it checks accumulation and replicas too."""
    refused: Mapping[int, str] = field(default_factory=dict)
    """Why a ZeRO stage cannot run."""
    unsupported: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, Only] = field(default_factory=dict)
    offers: tuple[str, ...] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of each variant."""

    def variants(self) -> Iterator[Variant]:
        for replicas, stage, dtype in product((False, True), ZERO_STAGES, DTYPES):
            refusal = dict.fromkeys(DTYPES, self.refused[stage]) if stage in self.refused else {}
            if (refusal or dtype in NO_FLOAT64) and (replicas or not self.quick_in_full):
                continue  # The layout's main variant says why.
            unobserved = {"clipped": "the engine clips inside its step"}
            if (stage, dtype) == (0, "float32"):
                unobserved["norm"] = "stage 0 in float32 reports no norm"
            # There the engine takes BF16_Optimizer, which clips in the gradients' own dtype.
            narrow = (self.axis, stage, dtype) == ("pipeline", 0, "bfloat16")
            options = _engine_options(stage, dtype) | self.options(stage)
            yield Variant(
                name=self.name + "-replicas" * replicas,
                operation="mesh_steps",
                run=self.loop.observe,
                zero_stage=stage,
                axes=("data", self.axis) if replicas else (self.axis,),
                max_ranks=None,
                dtypes=(dtype,),
                unsupported={**NO_FLOAT64, **refusal, **self.unsupported},
                limits={"norm_type": Only((2.0,), "the engine clips by the 2-norm"), **self.limits},
                offers=(*_OFFERS, *self.offers, *("loss_scale", "overflow") * (dtype == "float16")),
                unobserved=unobserved,
                options={name: values for name, values in options.items() if values},
                slow_for=self._slow_for(replicas, (stage, dtype)),
                formats={} if narrow else {"master": "float32"},
                cost="heavy",
                **self.facts,
            )

    def _slow_for(self, replicas: bool, setting: tuple[int, str]) -> dict[str, str]:
        in_full = setting == self.quick_in_full
        runs = {
            "clipping/mesh": in_full if replicas else in_full or setting in self.quick,
            "accumulation/mesh": in_full and not replicas,
        }
        return {name: _SLOW for name, in_quick in runs.items() if not in_quick}


def _engine_options(stage: int, dtype: str) -> Options:
    options = config_options(stage) | {_HIDES_GRADIENTS: ()}
    if dtype == "float32":
        return options
    options["communication_data_type"] = (None, None, "fp32")
    if stage:
        options["data_types.grad_accum_dtype"] = (None, "fp32")
    else:
        options["fused_adam"] = (False, True)
    if dtype == "float16":
        options["loss_scaling"] = ("static", "dynamic")
    elif stage < 2:
        options["bf16.immediate_grad_update"] = (False, True)
    return options
