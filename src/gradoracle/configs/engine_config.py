"""DeepSpeed's settings, fitted to tiny models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from gradoracle.backends.deepspeed.settings import (
    CONFIG_VARIANT,
    DTYPE_NAMES,
    KEPT,
    SIZES,
    ZERO,
    configured_spec,
    option_name,
)
from gradoracle.cases import DType, Scalar
from gradoracle.cases.case import option_trait
from gradoracle.configs.model import (
    ANY_MICROBATCHES,
    MOST_MICROBATCHES,
    STEP,
    WINDOW,
    Change,
    Config,
    Remark,
    Setup,
)
from gradoracle.names import ZERO_STAGES

STAGE = ZERO + "stage"
OFFLOAD_OPTIMIZER = ZERO + "offload_optimizer.device"
OFFLOAD_PARAM = ZERO + "offload_param.device"
CLIPPING = "gradient_clipping"
MICROBATCHES = "gradient_accumulation_steps"
YAML_NAMES = {
    STAGE: "zero_stage",
    OFFLOAD_OPTIMIZER: "offload_optimizer_device",
    OFFLOAD_PARAM: "offload_param_device",
    CLIPPING: CLIPPING,
    MICROBATCHES: MICROBATCHES,
}
"""What an Accelerate file can set in its `deepspeed_config`."""

_COMMUNICATION, _ACCUMULATION = "communication_data_type", "data_types.grad_accum_dtype"
_REDUCTION, _SCALE = "gradient_allreduce_op", "fp16.loss_scale"
# Above the whole model, above some parameters, and below most.
_TINY_SIZES = (4096, 24, 4)
# The scale itself passes through the tiny model in float16, and a dynamic one may double twice.
_LARGEST_STATIC_SCALE, _LARGEST_SCALE_POWER = 2.0**15, 12


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Config):
    backend: str = "deepspeed"
    """The library that drives the engine."""
    inline: bool = False
    """Whether the settings stand in an Accelerate file."""

    @property
    def libraries(self) -> Mapping[str, tuple[str, ...]]:
        plugin = {"accelerate": ("deepspeed-plugin",)} if self.backend == "accelerate" else {}
        return {"deepspeed": (), **plugin}

    @property
    def stage(self) -> int:
        return int(self._get(STAGE, 0))

    @property
    def dtype(self) -> DType:
        if self.settings.get("fp16.enabled"):
            return "float16"
        return "bfloat16" if self.settings.get("bf16.enabled") else "float32"

    def with_default_clipping(self, limit: Scalar) -> Self:
        if CLIPPING in self.settings:
            return self
        remark = Remark("assumed", CLIPPING, f"is not set, and this release's default is {limit}")
        return replace(self.changed({CLIPPING: limit}), remarks=(*self.remarks, remark))

    def describe(self) -> str:
        limit, steps = self._get(CLIPPING, 0), self._get(MICROBATCHES, 1)
        scale = "dynamic loss scale" if self._dynamic else f"loss scale {self._get(_SCALE, 1):g}"
        parts = [
            f"ZeRO stage {self.stage}",
            self.dtype,
            scale if self.dtype == "float16" else None,
            f"clipping at {limit:g}" if limit else "no clipping",
            f"K = {steps}" if steps else None,
            *(name for name, on in self._offloads.items() if on),
        ]
        return ", ".join(filter(None, parts))

    def setups(self) -> list[Setup]:
        limit, steps = self._get(CLIPPING, 0), self._get(MICROBATCHES, 1)
        options = self._options()
        lowest = self._get("fp16.min_loss_scale", 1) if self._dynamic else 0
        step = Setup(
            property_id=STEP,
            spec=configured_spec(self.backend),
            variant=CONFIG_VARIANT,
            dtype=self.dtype,
            zero_stage=self.stage,
            microbatches=(min(steps, MOST_MICROBATCHES),) if steps else ANY_MICROBATCHES,
            loss_scale=self._loss_scale,
            limit=None if limit and self.dtype == "float16" else limit,
            # An overflow at the lowest scale is an error by design.
            overflows=self.dtype == "float16" and self._loss_scale > lowest,
            options={name: v for name, v in options.items() if name not in self._unclippable()}
            | ({"loss_scaling": ("dynamic", "growing")} if self._dynamic else {}),
        )
        window = replace(
            step,
            property_id=WINDOW,
            accumulation_dtype=self._dtype_of(_ACCUMULATION),
            communication_dtype=self._dtype_of(_COMMUNICATION),
            sum_over_ranks=self.settings.get(_REDUCTION) == "sum",
            options=options | {"clips": (bool(limit),)},
        )
        return [step, window]

    def changes(self) -> Iterator[Change]:
        switches = (ZERO + "overlap_comm", ZERO + "reduce_scatter", ZERO + "contiguous_gradients")
        for setting, default in KEPT.items():
            if self._applies(setting) and self._value(setting) != default:
                yield {setting: default}
        if self._dynamic:
            yield {_SCALE: int(self._loss_scale)}
        for setting in switches if self.stage else ():
            if self._value(setting) == KEPT[setting]:
                yield {setting: not KEPT[setting]}
        for setting in (OFFLOAD_PARAM, OFFLOAD_OPTIMIZER):
            if self._get(setting, "none") != "none":
                yield {setting: "none"}
        for stage in sorted(ZERO_STAGES, key=lambda other: (abs(other - self.stage), -other))[1:]:
            yield {STAGE: stage}
        if self.dtype == "float16":
            yield {"fp16.enabled": False, "bf16.enabled": True}
        if self.dtype != "float32":
            yield {"fp16.enabled": False, "bf16.enabled": False}
        if self._get(MICROBATCHES, 1) != 1:
            yield {MICROBATCHES: 1}
        if self._get(CLIPPING, 0):
            yield {CLIPPING: 0}

    def spell(self, change: Change) -> str:
        if not self.inline:
            return super().spell(change)
        if "bf16.enabled" in change:
            return super().spell({"mixed_precision": "bf16" if change["bf16.enabled"] else "no"})
        if change.keys() <= YAML_NAMES.keys():
            return super().spell({YAML_NAMES[name]: value for name, value in change.items()})
        return f"{super().spell(change)} (in a deepspeed_config_file)"

    def settled_traits(self) -> dict[str, bool]:
        flags = {option_name(s): self._value(s) for s in KEPT if isinstance(KEPT[s], bool)}
        traits = {
            option_trait(name, value): value == held
            for name, held in (flags | self._offloads).items()
            for value in (False, True)
        }
        traits["loss-scale"] = self._dynamic or self._loss_scale != 1
        for scaling in ("static", "dynamic", "growing"):
            traits[f"loss_scaling={scaling}"] = self._dynamic == (scaling != "static")
        if steps := self._get(MICROBATCHES, 1):
            traits["accumulation"] = steps > 1
            if steps == 1:
                traits["used-only-before-last-microbatch"] = False
        return traits

    def scaling_remarks(self) -> Iterator[Remark]:
        yield from super().scaling_remarks()
        if (steps := self._get(MICROBATCHES, 1) or 0) > MOST_MICROBATCHES:
            yield Remark("changed", MICROBATCHES, f"{steps} became {MOST_MICROBATCHES}")
        for setting, sizes in self._sizes().items():
            if sizes != (self.settings.get(setting),):
                tried = ", ".join(map(str, sizes))
                yield Remark("changed", setting, f"scaled down with the model, to {tried}")
        for setting in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM):
            if self.settings.get(setting) == "nvme":
                yield Remark("not exercised", setting, "cpu stands in for nvme")
        for setting in self._unclippable():
            yield Remark("changed", setting, "checked for accumulation, but not with clipping")
        if self.dtype != "float16":
            return
        if self._get(CLIPPING, 0):
            yield Remark("changed", CLIPPING, "scaled down with the model, to fit float16")
        if self._dynamic:
            yield Remark("changed", "fp16.loss_scale_window", "1 or 1000, so that growth is seen")
            if (power := self._get("fp16.initial_scale_power", 16)) > _LARGEST_SCALE_POWER:
                text = f"{power} became {_LARGEST_SCALE_POWER}, to fit float16"
                yield Remark("changed", "fp16.initial_scale_power", text)
        elif self._get(_SCALE, 0) > _LARGEST_STATIC_SCALE:
            yield Remark("changed", _SCALE, f"became {self._loss_scale:g}, to fit float16")

    def _options(self) -> dict[str, tuple[Scalar, ...]]:
        fixed = {
            setting: self._value(setting)
            for setting in KEPT
            if self._applies(setting)
            # A default is left out, since an older release may lack the key.
            and (self._value(setting) != KEPT[setting] or setting == ZERO + "overlap_comm")
        }
        fixed |= self._offloads
        if self.stage == 0 and self.settings.get("fused_adam"):
            fixed["fused_adam"] = True
        if self._dynamic:
            fixed["loss_scaling"] = "dynamic"
        drawn = {name: (value,) for name, value in fixed.items()} | self._sizes()
        return {option_name(setting): values for setting, values in drawn.items()}

    def _sizes(self) -> dict[str, tuple[Scalar, ...]]:
        return {
            setting: tuple(dict.fromkeys(min(n, self._get(setting, n)) for n in _TINY_SIZES))
            for setting, stages in SIZES.items()
            if self.stage in stages
        }

    def _unclippable(self) -> list[str]:
        """Settings that the clipping oracle has no model of."""
        lossless = (None, self.dtype, "float32")
        found = [s for s in (_COMMUNICATION, _ACCUMULATION) if self._dtype_of(s) not in lossless]
        return found + [_REDUCTION] * (self.settings.get(_REDUCTION) == "sum")

    @property
    def _offloads(self) -> dict[str, bool]:
        return {
            "offload": self.stage > 0 and self._get(OFFLOAD_OPTIMIZER, "none") != "none",
            "offload_param": self.stage == 3 and self._get(OFFLOAD_PARAM, "none") != "none",
        }

    @property
    def _dynamic(self) -> bool:
        return self.dtype == "float16" and not self._get(_SCALE, 0)

    @property
    def _loss_scale(self) -> float:
        if self._dynamic:
            return float(2 ** min(self._get("fp16.initial_scale_power", 16), _LARGEST_SCALE_POWER))
        static = self._get(_SCALE, 1) if self.dtype == "float16" else 1
        return float(min(static, _LARGEST_STATIC_SCALE))

    def _applies(self, setting: str) -> bool:
        section = setting.partition(".")[0]
        if section in ("fp16", "bf16"):
            return DTYPE_NAMES[section] == self.dtype
        return self.stage > 0 or not setting.startswith(ZERO)

    def _value(self, setting: str) -> Scalar:
        default = self.stage == 3 if setting == ZERO + "overlap_comm" else KEPT[setting]
        return self.settings.get(setting, default)

    def _dtype_of(self, setting: str) -> DType | None:
        name = self._get(setting, None)
        return cast(DType | None, DTYPE_NAMES.get(name, name))

    def _get(self, setting: str, default: Scalar) -> Any:
        return self.settings.get(setting, default)
