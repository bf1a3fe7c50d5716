"""From a selection to the cells of a run."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import cast

from gradoracle.backends.library import library
from gradoracle.backends.loading import Loaded, backend_names, is_external, load
from gradoracle.cases import Cell, DType, Variant
from gradoracle.cases.case import counted
from gradoracle.cases.rules import MATCH_RULE
from gradoracle.conformance.properties import Property, all_properties
from gradoracle.conformance.rules import rule_property
from gradoracle.engine.profiles import PROFILES
from gradoracle.engine.results import bare_result
from gradoracle.engine.selection import Selection
from gradoracle.engine.trial import RunnableCell
from gradoracle.errors import BadInput, CouldNotCheck
from gradoracle.names import DTYPES, FAMILIES, LEFT_TO_STANDARD, REAL_SIZE, SELECTABLE_FAMILIES
from gradoracle.ranks.pool import RankPool
from gradoracle.reports.model import Result, Status

Planned = RunnableCell | Result
"""A cell to search, or one whose result is settled without running it."""


def plan(selection: Selection, ranks: RankPool) -> list[Planned]:
    """Every selected cell, with those that share a group of ranks next to each other."""
    planned: dict[str, Planned] = {}
    for spec in dict.fromkeys(selection.backends or backend_names()):
        devices = None if selection.device == "cpu" else count_devices(spec, ranks)
        for item in _plan_backend(spec, selection, ranks, devices):
            name = planned_id(item)
            if planned.setdefault(name, item) is not item:
                raise BadInput(f"backend {spec}: two variants or backends give the cell {name}")
    return list(planned.values())


def count_devices(spec: str, ranks: RankPool) -> int:
    if is_external(spec):
        # A vendor's device may exist only once its package is imported.
        with suppress(CouldNotCheck):
            ranks.load(spec)
    return ranks.device_count()


def planned_id(item: Planned) -> str:
    return item.cell.id if isinstance(item, RunnableCell) else item.id


def load_backend(spec: str, ranks: RankPool) -> Loaded:
    """A backend's facts, or `CouldNotCheck` with the cause and the install line."""
    if obstacle := _obstacle(spec):
        raise CouldNotCheck(obstacle)
    try:
        return ranks.load(spec)
    except CouldNotCheck as error:
        if is_external(spec):
            raise CouldNotCheck(f"it fails to import ({error})") from error
        raise CouldNotCheck(library(spec).import_failure(error)) from error


def runnable_cells(
    spec: str, backend: Loaded, world_size: int, device: str
) -> Iterator[RunnableCell]:
    pairs = product(all_properties().values(), enumerate(backend.variants))
    for prop, (index, variant) in chain(pairs, _rule_properties(spec, backend)):
        if variant.operation != prop.operation.name or not variant.runs_on(world_size):
            continue
        for dtype in DTYPES if prop.autocast or not variant.autocast else ():
            if dtype in variant.dtypes and dtype in prop.dtypes:
                cell = Cell(
                    family=prop.family,
                    name=prop.name,
                    backend=backend.name,
                    variant=variant.name,
                    dtype=cast(DType, dtype),
                    mesh=variant.mesh_on(world_size),
                    device=device,
                )
                yield RunnableCell(cell, prop, spec, backend, index)


def _rule_properties(spec: str, backend: Loaded) -> Iterator[tuple[Property, tuple[int, Variant]]]:
    for index, variant in enumerate(backend.variants):
        if variant.operation == MATCH_RULE.name:
            # The reference is the oracle, so this process imports the backend too.
            rules = backend.rules or load(spec).rules
            yield rule_property(variant.name, rules[variant.name]), (index, variant)


def _plan_backend(
    spec: str, selection: Selection, ranks: RankPool, devices: int | None
) -> Iterator[Planned]:
    offered = SELECTABLE_FAMILIES if is_external(spec) else library(spec).families
    families = [name for name in offered if name in (selection.families or FAMILIES)]
    if not families:
        return
    device = selection.device
    try:
        if devices == 0:
            raise CouldNotCheck(f"torch finds no {device} device on this machine")
        backend = load_backend(spec, ranks)
    except CouldNotCheck as error:
        absent = devices == 0 or _obstacle(spec) is not None
        asked = devices == 0 or bool(selection.backends)
        status: Status = "not-run" if absent and (selection.optional or not asked) else "error"
        yield from (Result.for_family(each, spec, device, status, str(error)) for each in families)
        return
    for world_size in selection.effective_world_sizes:
        cells = runnable_cells(spec, backend, world_size, device)
        selected = [each for each in cells if _is_selected(each, selection)]
        left_out = _left_out_of_quick(selected, selection) if selection.profile == "quick" else {}
        for runnable in selected:
            if reason := _why_unsupported(runnable):
                yield bare_result(runnable, "unsupported", reason)
            elif reason := left_out.get(runnable.cell.id):
                yield bare_result(runnable, "not-run", reason + LEFT_TO_STANDARD)
            elif devices is not None and world_size > devices:
                reason = f"this machine has only {counted(devices, f'{device} device')}"
                reason += "; --share-device lets ranks share"
                asked = bool(selection.world_sizes) and not selection.optional
                yield bare_result(runnable, "error" if asked else "not-run", reason)
            else:
                yield runnable


def _why_unsupported(runnable: RunnableCell) -> str | None:
    unsupported = {**runnable.variant.gaps, **runnable.variant.unsupported}
    return unsupported.get(runnable.cell.dtype) or unsupported.get(runnable.cell.device)


def _left_out_of_quick(cells: Sequence[RunnableCell], selection: Selection) -> dict[str, str]:
    """A slow cell runs after all if the user's filters leave none to stand in for it."""
    cells = [each for each in cells if not _why_unsupported(each)]
    slow = {each.cell.id: each.variant.slow_for.get(each.prop.id) for each in cells}
    running = {each.cell.variant for each in cells if not slow[each.cell.id]}
    is_narrowed = bool(selection.dtypes or selection.zero_stages or selection.matching)
    reasons = {
        each.cell.id: each.variant.builds
        or (slow[each.cell.id] if each.cell.variant in running or not is_narrowed else None)
        for each in cells
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _obstacle(spec: str) -> str | None:
    return None if is_external(spec) else library(spec).obstacle


def _is_selected(runnable: RunnableCell, selection: Selection) -> bool:
    cell = runnable.cell
    only_for = {} if selection.world_sizes else PROFILES[selection.profile].only_for
    belongs = only_for.get(cell.world_size)
    # The quick profile has real sizes only if they are asked for by name.
    asked = selection.profile != "quick" or any(REAL_SIZE in text for text in selection.matching)
    return (
        (asked or REAL_SIZE not in cell.name)
        and (belongs is None or belongs(runnable.variant, runnable.prop))
        and cell.family in (selection.families or SELECTABLE_FAMILIES)
        and cell.dtype in (selection.dtypes or DTYPES)
        and (not selection.zero_stages or cell.zero_stage in selection.zero_stages)
        and all(text in cell.id for text in selection.matching)
    )
