"""How much a run does."""

from collections.abc import Mapping
from dataclasses import dataclass

from gradoracle.cases import Variant
from gradoracle.conformance.properties import Property


@dataclass(frozen=True)
class Profile:
    world_sizes: tuple[int, ...]
    cases: Mapping[str, int]
    """For each cell, by the variant's cost."""
    shrink_seconds: float

    def cases_for(self, variant: Variant, checks: Property) -> int:
        return max(1, round(self.cases[variant.cost] * checks.effort))


PROFILES = {
    "quick": Profile((1, 2), {"light": 60, "medium": 14, "heavy": 8}, 10),
    "standard": Profile((1, 2, 3, 4), {"light": 240, "medium": 40, "heavy": 24}, 15),
    "release": Profile((1, 2, 3, 4, 8), {"light": 1500, "medium": 200, "heavy": 80}, 25),
}
