"""What `check-config` prints."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from gradoracle.cases.case import counted
from gradoracle.configs.model import Config, Kind, Remark
from gradoracle.configs.reach import Reachable
from gradoracle.configs.repair import Repair
from gradoracle.errors import ExitStatus
from gradoracle.reports.model import Finding, Report, Result
from gradoracle.reports.wording import failure_text


def remark_lines(config: Config) -> Iterator[str]:
    """Settings that met the same fate share a line."""
    remarks: list[Remark] = [*config.remarks, *config.scaling_remarks()]
    for kind in get_args(Kind):
        fates: dict[str, list[str]] = {}
        for remark in remarks:
            if remark.kind == kind:
                fates.setdefault(remark.text, []).append(remark.setting)
        for text, settings in fates.items():
            yield f"{kind.upper()} {', '.join(settings)}: {text}"


def warning_lines(faults: Sequence[Reachable]) -> Iterator[str]:
    for fault in faults:
        entry = fault.entry
        needs = [clause.replace("|", " or ").replace("!", "not ") for clause in fault.needs]
        variants = f" ({' or '.join(entry.variants)})" if entry.variants else ""
        yield f"WARNING {entry.id}: {entry.summary}"
        yield _row("needs", "; ".join([fault.family + variants, *needs]))
        yield _row("workaround", entry.workaround)


def failure_blocks(report: Report, out: Path) -> Iterator[str]:
    """Each fault once, on the first case that showed it."""
    reasons = {result.reason: result for result in reversed(report.results) if result.reason}
    yield from (f"ERROR {result.id}: {reason}" for reason, result in reasons.items())
    faults: dict[str, tuple[Result, Finding]] = {}
    for result in report.results:
        for finding in result.findings:
            faults.setdefault(finding.deviation or finding.signature, (result, finding))
    blocks: dict[str, list[str]] = {}
    for result, finding in faults.values():
        lines = blocks.setdefault(finding.counterexample, [failure_text(result, finding, out)])
        if finding.deviation:
            known = report.deviations[finding.deviation]
            lines.append(f"KNOWN {finding.deviation}: {known.summary}")
            lines.append(_row("workaround", known.workaround))
    yield from map("\n".join, blocks.values())


def repair_line(config: Config, repair: Repair) -> str:
    if not repair.changes:
        return f"FIX none found among {counted(repair.tried, 'change')} of settings"
    return f"FIX it passes with {' and '.join(map(config.spell, repair.changes))}"


def verdict_line(config: Config, report: Report, warnings: int) -> str:
    cases = counted(sum(result.cases for result in report.results), "case")
    if report.exit_status == ExitStatus.FAILED:
        failed = sum(result.status == "fail" for result in report.results)
        extent = f"{failed} of {counted(len(report.results), 'cell')}; {cases}"
        return f"FAILED: the config alone triggers a fault ({extent})"
    if report.exit_status != ExitStatus.CONFORMS:
        return "COULD NOT CHECK"
    left = sum(r.kind == "not exercised" for r in (*config.remarks, *config.scaling_remarks()))
    parts = [
        f"CONFORMS: the gradient was right in {cases}",
        f"{counted(left, 'setting')} not exercised" if left else None,
        f"{counted(warnings, 'known fault')} within reach of your code" if warnings else None,
    ]
    return "; ".join(filter(None, parts))


def _row(name: str, text: str) -> str:
    return f"  {name:<16}{text}"
