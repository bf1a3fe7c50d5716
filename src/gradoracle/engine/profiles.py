"""How much a run does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gradoracle.cases import Variant
from gradoracle.conformance.properties import Property


@dataclass(frozen=True)
class Profile:
    world_sizes: tuple[int, ...]
    cases: Mapping[str, int]
    """For each cell, by the variant's cost."""
    shrink_seconds: float
    only_for: Mapping[int, Callable[[Variant, Property], bool]] = field(default_factory=dict)
    """Further world sizes, each with what runs at it."""
    thinned_above: int | None = None
    """On more ranks than this, a cell gets fewer cases, so that it costs about the same."""
    cpu_elements: int = 2**22
    """The most in one tensor of a real-size case on a CPU. Elsewhere only memory limits it."""

    def cases_for(self, variant: Variant, prop: Property, world_size: int = 1) -> int:
        share = min(1, (self.thinned_above or world_size) / world_size)
        return max(1, round(self.cases[variant.cost] * prop.effort * share))


def _has_several_axes(variant: Variant, prop: Property) -> bool:
    return len(variant.axes) > 1


def _needs_eight(variant: Variant, prop: Property) -> bool:
    return variant.has_mesh or prop.family == "kfac"


PROFILES = {
    "quick": Profile(
        (1, 2), {"light": 60, "medium": 14, "heavy": 8}, 10, {4: _has_several_axes}, 2
    ),
    "standard": Profile((1, 2, 3, 4), {"light": 240, "medium": 40, "heavy": 24}, 15),
    "release": Profile(
        (1, 2, 3, 4), {"light": 480, "medium": 80, "heavy": 48}, 25, {8: _needs_eight}, 2, 2**25
    ),
}
