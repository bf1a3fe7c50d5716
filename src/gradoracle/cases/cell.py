"""The unit of a run, and its id."""

from dataclasses import dataclass

from gradoracle.cases.case import counted
from gradoracle.cases.formats import DType


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One property on one variant of a backend, at one dtype, world size and device."""

    family: str
    name: str
    """The property's name within its family."""
    backend: str
    variant: str
    dtype: DType
    world_size: int = 1
    zero_stage: int | None = None
    device: str = "cpu"

    @property
    def property_id(self) -> str:
        return f"{self.family}/{self.name}"

    @property
    def id(self) -> str:
        """Stable across releases: baselines are matched by it."""
        parts = [
            f"{self.backend}-{self.variant}",
            None if self.zero_stage is None else f"zero{self.zero_stage}",
            self.dtype,
            counted(self.world_size, "rank"),
            None if self.device == "cpu" else self.device,
        ]
        return f"{self.property_id}[{', '.join(filter(None, parts))}]"
