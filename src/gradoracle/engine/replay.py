"""Run a stored counterexample again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradoracle.backends.deepspeed.settings import CONFIG_VARIANT, configured_spec
from gradoracle.backends.loading import backend_names
from gradoracle.cases.case import option_trait
from gradoracle.cases.counterexample import Counterexample, parts_fitting
from gradoracle.cases.former_names import current_signature
from gradoracle.engine.other_facts import keep
from gradoracle.engine.plan import count_devices, load_backend, runnable_cells
from gradoracle.engine.results import as_finding, bare_result
from gradoracle.engine.selection import Selection
from gradoracle.engine.stored import stored_case
from gradoracle.engine.tally import FailureGroup
from gradoracle.engine.trial import RunnableCell, TrialRunner
from gradoracle.errors import BadInput, CouldNotCheck
from gradoracle.ranks.pool import RankPool
from gradoracle.reports.model import Result


def replay(
    path: Path, specs: Sequence[str], timeout: float, *, share_device: bool = False
) -> Result:
    """The case's result, passed or failed. Known deviations excuse nothing here."""
    stored = Counterexample.read(path)
    cell = stored.cell
    # The file only ever names a backend. It cannot point to code of its own.
    if not specs and cell.backend not in backend_names():
        raise BadInput(
            f"{path} is for the backend {cell.backend!r}, which is not registered; "
            "add --backend FILE.py:OBJECT or --backend MODULE:OBJECT"
        )
    if not specs and cell.variant == CONFIG_VARIANT:
        specs = [configured_spec(cell.backend)]
    specs = tuple(specs) or (cell.backend,)
    # For its checks on each value.
    Selection(backends=specs, world_sizes=(cell.world_size,), device=cell.device, timeout=timeout)
    case = stored_case(stored, path)
    with RankPool(cell.device, timeout=timeout, share_device=share_device) as ranks:
        if cell.device != "cpu" and count_devices(specs[0], ranks) < cell.world_size:
            raise CouldNotCheck(
                f"this machine has too few {cell.device} devices for {cell.id}; "
                "if it has one, add --share-device"
            )
        runnable = find_cell(stored, specs, ranks)
        run_trial = TrialRunner(runnable, ranks)
        with parts_fitting(path):
            trial = run_trial(case)
        if trial.rank_failure and not run_trial(case, fresh=True).rank_failure:
            raise CouldNotCheck(f"a rank {trial.rank_failure.kind}, but not again on fresh ranks")
    if trial.refusal is not None:
        raise CouldNotCheck(f"the backend refuses the case: {trial.refusal}")
    if not trial.unexcused:
        return bare_result(runnable, "pass")
    same = trial.showing(current_signature(stored.signature))
    mismatch = same or trial.unexcused[0]
    signature = current_signature(stored.signature) if same else mismatch.signature
    group = FailureGroup(signature, case, mismatch, spoiled=trial.unexcused)
    keep(group.samples, trial, shown=True)
    plain = frozenset(option_trait(n, values[0]) for n, values in runnable.variant.options.items())
    finding = as_finding(runnable, group, plain, str(path))
    return bare_result(runnable, "fail").model_copy(update={"findings": (finding,)})


def find_cell(stored: Counterexample, specs: Sequence[str], ranks: RankPool) -> RunnableCell:
    """The stored cell, or else its counterpart in a backend of another name."""
    cell = stored.cell
    candidates = []
    for spec in specs:
        try:
            backend = load_backend(spec, ranks)
        except CouldNotCheck as error:
            raise CouldNotCheck(f"{spec}: {error}") from error
        for runnable in runnable_cells(spec, backend, cell.world_size, cell.device):
            if replace(runnable.cell, backend=cell.backend) == cell:
                candidates.append(runnable)
    if not candidates:
        raise CouldNotCheck(f"{', '.join(specs)} has no cell like {cell.id}")
    return next((found for found in candidates if found.cell == cell), candidates[0])
