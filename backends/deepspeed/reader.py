"""What a config means, according to DeepSpeed's own reader. No engine is built from it."""

from types import SimpleNamespace
from typing import Any, Literal
from unittest.mock import patch

from pydantic import BaseModel, Field, FiniteFloat

from gradoracle.backends.deepspeed.engine import CONFIG_DTYPES, deepspeed
from gradoracle.backends.deepspeed.settings import (
    FITTED,
    KEPT,
    OFFLOADS,
    PARALLEL,
    SEQUENCE_SIZE,
    SIZES,
    ZERO,
)
from gradoracle.backends.kit.reading import library_decides
from gradoracle.cases import Scalar

_ABSENT = object()


class _TopLevel(BaseModel, strict=True, from_attributes=True):
    """DeepSpeed takes these as they are, and fails or misreads them only once it trains."""

    gradient_accumulation_steps: int
    gradient_clipping: FiniteFloat
    gradient_predivide_factor: FiniteFloat = Field(gt=0)
    prescale_gradients: Literal[True, False, 0, 1]
    disable_allgather: Literal[True, False, 0, 1]
    managed_gradient_accumulation: Literal[True, False, 0, 1] = True


class _Mesh(BaseModel):
    """`deepspeed.initialize` takes these from the file itself."""

    sequence_parallel_size: int = Field(1, ge=1)
    data_parallel_size: int | None = Field(None, ge=1)


def read(data: dict[str, Any], ranks: int) -> dict[str, Scalar]:
    """The settings that the check uses and this release has, by their dotted paths."""
    # The reader would ask this machine for a GPU, if `aio` names GPUDirect Storage.
    data = {key: value for key, value in data.items() if key != "aio"}
    launched = patch.multiple(deepspeed.comm, get_rank=lambda: 0, get_world_size=lambda: ranks)
    with launched, library_decides("deepspeed"):
        mesh = _Mesh.model_validate(data if SEQUENCE_SIZE in data else {})
        parsed = deepspeed.runtime.config.DeepSpeedConfig(data)
        _TopLevel.model_validate(parsed)
        accumulation = parsed.grad_accum_dtype
        accumulation = accumulation and deepspeed.runtime.config.DtypeEnum(accumulation).name
    tensor = getattr(parsed, "tensor_parallel_config", None)
    vars(parsed).update(mesh)
    sections = {
        "": parsed,
        # The tiny network needs a plan of its own, which earlier releases do not take.
        "tensor_parallel": tensor if hasattr(tensor, "partition_config") else None,
        "zero_optimization": parsed.zero_config,
        "data_types": SimpleNamespace(grad_accum_dtype=accumulation),
        "fp16": getattr(parsed, "float16_config", None) or _old_section(data, "fp16", "FP16"),
        "bf16": getattr(parsed, "bfloat16_config", None) or _old_section(data, "bf16", "BFLOAT16"),
    }
    settings = {}
    for setting in (*KEPT, *SIZES, *FITTED, *PARALLEL):
        section, _, key = setting.rpartition(".")
        value = getattr(sections[section], key.removeprefix("stage3_"), _ABSENT)
        if value is not _ABSENT:
            settings[setting] = _plain(value)
    for setting in OFFLOADS.values():
        offload = getattr(parsed.zero_config, setting.removeprefix(ZERO).removesuffix(".device"))
        settings[setting] = _plain(offload.device) if offload else "none"
    torch_adam = (parsed.optimizer_params or {}).get("torch_adam")
    return settings | {"fused_adam": parsed.optimizer_name in ("adam", "adamw") and not torch_adam}


def _old_section(data: dict[str, Any], name: str, prefix: str) -> SimpleNamespace:
    """Early releases have no model of a precision's section, only a constant for each default."""
    defaults = {
        constant[len(prefix) + 1 :].removesuffix("_DEFAULT").lower(): value
        for constant, value in vars(deepspeed.runtime.constants).items()
        if constant.startswith(prefix) and constant.endswith("_DEFAULT")
    }
    return SimpleNamespace(**defaults | data.get(name, data.get(prefix.lower(), {})))


def _plain(value: Any) -> Any:
    """Free of DeepSpeed's and torch's types, which the driver must not import."""
    value = getattr(value, "value", value)
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    return CONFIG_DTYPES.get(str(value).removeprefix("torch."), value)
