"""The known deviations that a config leaves open."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gradoracle.cases import Cell, Mesh
from gradoracle.cases.facts import AUTOCAST_SUFFIX
from gradoracle.configs.model import Config
from gradoracle.verdict.deviations import Deviation

_CONFIGURED_AXES = {"tensor", "sequence"}


@dataclass(frozen=True)
class Reachable:
    deviation: Deviation
    needs: tuple[str, ...]
    """The entry's traits that are up to the user's code or data."""
    family: str
    """Or the axis of model parallelism that the fault needs."""

    @property
    def in_any_loop(self) -> bool:
        """The others are functions, stages or experts that a script must choose to use."""
        return self.family in ("clipping", "accumulation", *_CONFIGURED_AXES)


def reachable(
    configs: Sequence[Config],
    deviations: Sequence[Deviation],
    is_installed: Callable[[Deviation], bool],
) -> list[Reachable]:
    """Each fault once: those of every loop first, then the silent, then the easiest to meet."""

    def remoteness(fault: Reachable) -> tuple[bool, bool, int]:
        loud = all(signature.startswith("run:") for signature in fault.deviation.entry.signatures)
        return not fault.in_any_loop, loud, len(fault.needs)

    faults: dict[str, Reachable] = {}
    for fault in sorted((f for c in configs for f in _reachable(c, deviations)), key=remoteness):
        # One symptom of a fault may belong to another release than the next.
        if fault.deviation.entry.id not in faults and is_installed(fault.deviation):
            faults[fault.deviation.entry.id] = fault
    return list(faults.values())


def _reachable(config: Config, deviations: Sequence[Deviation]) -> Iterator[Reachable]:
    settled = config.settled_traits()
    # A config with eight ranks reaches what the check, with fewer, may not.
    layouts = {
        (setup.dtype, Mesh(data=ranks, zero_stage=setup.zero_stage))
        for ranks in config.accumulation
        for setup in config.setups(ranks)
    }
    for deviation in deviations:
        entry, backend = deviation.entry, deviation.entry.backend
        cell = deviation.counterexample.cell
        axes = {axis for axis, size in cell.mesh.sizes.items() if size > 1}
        if backend not in config.libraries or (axes & _CONFIGURED_AXES) - config.axes.keys():
            continue
        cells = (
            Cell(family="", name="", backend=backend, variant=variant, dtype=dtype, mesh=mesh)
            for dtype, mesh in layouts
            for variant in config.libraries[backend] or entry.variants or ("",)
            if not variant.endswith(AUTOCAST_SUFFIX)
        )
        clauses = {clause: _truth(clause, settled) for clause in entry.traits}
        if False not in clauses.values() and any(map(entry.selects, cells)):
            needs = tuple(clause for clause, held in clauses.items() if held is None)
            yield Reachable(deviation, needs, min(axes - {"data", "shard"} or {cell.family}))


def _truth(clause: str, settled: Mapping[str, bool]) -> bool | None:
    """None where the config does not decide."""
    options = {trait.partition("=")[0] for trait in settled}
    terms: list[bool | None] = []
    for term in map(str.strip, clause.split("|")):
        trait = term.removeprefix("!")
        # An option has no values but those that the config gives it.
        held = settled.get(trait, False if trait.partition("=")[0] in options else None)
        terms.append(None if held is None else held != term.startswith("!"))
    return True if True in terms else None if None in terms else False
