"""What Accelerate makes of a user's config. This module imports nothing heavy."""

from dataclasses import dataclass
from typing import Any

from gradoracle.cases import Scalar


@dataclass(frozen=True, kw_only=True)
class Launch:
    ranks: int
    precision: str | None
    """`no`, `bf16` or `fp16`, or None if the script is left to choose."""
    fp8: bool
    """Whether `bf16` stands in for it."""
    deepspeed: dict[str, Any] | None
    """The config that the DeepSpeed plugin builds. It may still hold "auto"."""
    sequence_ranks: int
    """Those that share a sequence under DeepSpeed's Ulysses, by `parallelism_config`."""
    fsdp: dict[str, Scalar] | None
    """The FSDP plugin's version, and its settings as a case's options."""
