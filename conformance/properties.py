"""A property ties an operation to its strategy, its oracle and its requirements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from hypothesis.strategies import SearchStrategy

from gradoracle.cases import Case, DType, Operation, Variant
from gradoracle.cases.rules import RuleCase
from gradoracle.names import DTYPES, RULES, family_modules
from gradoracle.oracle.expected import Oracle, Suspect
from gradoracle.reports.model import Level
from gradoracle.strategies import Space
from gradoracle.verdict.judge import Judge


@dataclass(frozen=True, kw_only=True)
class Property:
    id: str
    """`family/name`. It is part of cell ids and counterexamples, so it never changes."""
    operation: Operation
    cases: Callable[[Space], SearchStrategy[Case]]
    against: Oracle
    requires: Mapping[str, str]
    """The requirement that each quantity checks. Any other failure counts against the first."""
    level: Level = "core"
    evidence: tuple[str, ...] = ()
    """A case is weak if zeros would pass for these quantities; by default, for all."""
    keeps_dtype: tuple[str, ...] = ()
    """Quantities that must come back in the cell's dtype."""
    autocast_keeps_dtype: tuple[str, ...] = ()
    """Those that must do so under autocast."""
    stages: tuple[str, ...] = ()
    """Quantities from whose observed values later ones are judged."""
    suspects: tuple[Suspect, ...] = ()
    dtypes: tuple[str, ...] = DTYPES
    autocast: bool = True
    """Whether a variant under autocast runs it too."""
    effort: float = 1.0
    """Multiplies the profile's number of cases."""

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]

    def requirement(self, quantity: str) -> str:
        return self.requires.get(quantity) or next(iter(self.requires.values()))

    def space(self, variant: Variant, dtype: DType, world_size: int) -> Space:
        return Space(
            dtype=dtype,
            mesh=variant.mesh_on(world_size),
            meshes=tuple(variant.meshes_on(world_size)),
            choices=self.operation.choices_of(variant),
            options=variant.options,
            tf32="tf32-products" in variant.shortcuts,
        )

    def judge(self, variant: Variant, dtype: DType) -> Judge:
        return Judge(
            oracle=self.against,
            formats=self.operation.formats_of(variant, dtype),
            conventions=self.operation.conventions_of(variant),
            orders=self.operation.orders_of(variant),
            suspects=self.suspects,
            evidence=self.evidence,
            keeps_dtype=self.autocast_keeps_dtype if variant.autocast else self.keeps_dtype,
            stages=self.stages,
            unobserved=variant.unobserved,
        )


@cache
def all_properties() -> dict[str, Property]:
    modules = family_modules("gradoracle.conformance")
    return {found.id: found for module in modules for found in module.PROPERTIES}


def case_type_of(property_id: str) -> type[Case] | None:
    """None if there is no such property. Users name their own rules, so any of those may exist."""
    if property_id.startswith(f"{RULES}/"):
        return RuleCase
    found = all_properties().get(property_id)
    return found.operation.case_type if found else None
