"""A baseline's counterexamples, which a run replays before it draws cases of its own."""

from collections import defaultdict
from pathlib import Path

from gradoracle.cases import Case
from gradoracle.cases.counterexample import Counterexample
from gradoracle.conformance.properties import case_type_of
from gradoracle.engine.stored import stored_case
from gradoracle.errors import BadInput
from gradoracle.reports.folder import report_file
from gradoracle.reports.model import Report


def baseline_cases(baseline: Path | None) -> dict[str, dict[str, Case]]:
    """The stored cases, by cell id and file name."""
    cases: dict[str, dict[str, Case]] = defaultdict(dict)
    if baseline is None:
        return cases
    source = report_file(baseline)
    for result in Report.read(source).results:
        # A property that this release lacks shows at the gate, as cells that are gone.
        if case_type_of(result.test) is None:
            continue
        for finding in result.findings:
            path = source.parent / finding.counterexample
            if not path.exists():
                raise BadInput(f"{source}: {path} is missing; keep a baseline's whole folder")
            stored = Counterexample.read(path)
            if stored.cell.id != result.id:
                raise BadInput(f"{path} is for {stored.cell.id}, but {source} says {result.id}")
            cases[result.id][path.name] = stored_case(stored, path, ask_oracle=False)
    return cases
