"""What `check-config` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

from gradoracle.cases.case import counted
from gradoracle.configs.model import Change, Config, Kind, Remark
from gradoracle.configs.reach import Reachable
from gradoracle.errors import ExitStatus
from gradoracle.reports.model import Finding, KnownDeviation, Report, Result
from gradoracle.reports.wording import failure_text
from gradoracle.verdict.deviations import Entry

Line = tuple[str, str]
"""A label and its text, for the terminal and the report."""
_PLAIN_NAMES = {"normalization": "optimizer", "projection": "per-example gradient", "expert": "MoE"}


def heading(path: Path, configs: Sequence[Config], versions: Mapping[str, str]) -> Iterator[str]:
    installed = ", ".join(f"{name} {version}" for name, version in versions.items())
    yield f"{path}, on cpu with {installed}:"
    for config in configs:
        *others, last = config.accumulation
        yield f"  {config.describe()}, {' or '.join([*map(str, others), counted(last, 'rank')])}"


def remark_lines(remarks: Sequence[Remark]) -> Iterator[Line]:
    """Settings that met the same fate share a line."""
    for kind in get_args(Kind):
        fates: dict[str, list[str]] = {}
        for remark in remarks:
            if remark.kind == kind:
                fates.setdefault(remark.text, []).append(remark.setting)
        for text, settings in fates.items():
            yield kind.upper(), f"{', '.join(settings)}: {text}"


def warning(fault: Reachable) -> Line:
    return "WARNING", f"{_sentences(fault.deviation.entry)} ({fault.deviation.entry.id})"


def warning_lines(faults: Sequence[Reachable]) -> Iterator[Line]:
    """Faults in functions that most scripts never call are only counted."""
    yield from (warning(fault) for fault in faults if fault.in_any_loop)
    others = Counter((f.deviation.entry.backend, f.family) for f in faults if not f.in_any_loop)
    for (backend, family), count in others.items():
        text = f"If your code calls {backend}'s {_PLAIN_NAMES.get(family, family)} functions"
        yield "WARNING", f"{text}, see the report for {counted(count, 'known fault')}."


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
            lines.append(f"KNOWN {finding.deviation}: {_sentences(known)}")
    yield from map("\n".join, blocks.values())


def repair_line(config: Config, changes: Sequence[Change], *, several: bool) -> Line:
    where = f"for {config.describe()}: " if several else ""
    if not changes:
        return "FIX", f"{where}no change of one or two settings that was tried passes"
    return "FIX", f"{where}it passes with {' and '.join(map(config.spell, changes))}"


def verdict_line(
    checked: Sequence[tuple[Config, Sequence[Result]]],
    report: Report,
    remarks: Sequence[Remark],
    faults: Sequence[Reachable],
) -> str:
    cases = counted(sum(result.cases for result in report.results), "case")
    if report.exit_status == ExitStatus.FAILED:
        failed = sum(result.status == "fail" for result in report.results)
        extent = f"{failed} of {counted(len(report.results), 'cell')}; {cases}"
        doubted = {c.dtype for c, own in checked if any(r.status != "pass" for r in own)}
        right = " and ".join(sorted({config.dtype for config, _ in checked} - doubted))
        elsewhere = f". It was right in {right}; --precision names the one you use" if right else ""
        return f"FAILED: the config alone triggers a fault ({extent}){elsewhere}"
    if report.exit_status != ExitStatus.CONFORMS:
        return "COULD NOT CHECK"
    left = sum(remark.kind == "not exercised" for remark in remarks)
    warnings = sum(fault.in_any_loop for fault in faults)
    parts = [
        f"CONFORMS: the gradient was right in {cases}",
        f"{counted(left, 'setting')} not exercised" if left else None,
        f"{counted(warnings, 'known fault')} within reach of your code" if warnings else None,
    ]
    return "; ".join(filter(None, parts))


def _sentences(known: Entry | KnownDeviation) -> str:
    return f"{known.summary} Workaround: {known.workaround}"
