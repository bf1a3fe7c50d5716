"""What a planted fault is."""

from dataclasses import dataclass, field
from enum import StrEnum


class Kind(StrEnum):
    FACTOR = "wrong constant factor"
    DENOMINATOR = "wrong data-dependent denominator"
    AXIS = "wrong axis, index or pairing"
    LOST = "lost contribution"
    STALE = "stale or aliased state"
    SYNC = "missed synchronization"
    FORMULA = "wrong norm or clip formula"
    ORDER = "stage skipped or misordered"
    PRECISION = "low-precision reduction"


@dataclass(frozen=True)
class Fault:
    property_id: str
    """Only this property's cells get the chance to catch it."""
    name: str
    kind: Kind
    subtle: str = ""
    """The two conditions that it needs at once, or its width."""
    held_out: bool = field(default=False, kw_only=True)
    diagnosis: str = field(default="", kw_only=True)
    """The kind that a report should give it, if gradoracle has a name for it."""

    @property
    def family(self) -> str:
        return self.property_id.partition("/")[0]
