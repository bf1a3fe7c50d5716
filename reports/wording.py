"""The sentences that every renderer shares."""

import shlex
from collections import Counter
from pathlib import Path

from gradoracle.cases.case import counted
from gradoracle.errors import ExitStatus
from gradoracle.reports.model import UNBOUNDED, Finding, Report, Result

STATUS_ORDER = ("fail", "range fail", "error", "known", "pass", "unsupported", "not-run")
_TRACEBACK_LINES = 6


def shown_status(result: Result, strict_range: bool) -> str:
    """The status, setting apart a failure that does not fail the run."""
    tolerated = result.status == "fail" and not result.fails_run(strict_range)
    return "range fail" if tolerated else result.status


def tally(results: list[Result], strict_range: bool) -> list[tuple[str, int]]:
    counts = Counter(shown_status(result, strict_range) for result in results)
    return [(status, counts[status]) for status in STATUS_ORDER if counts[status]]


def headline(report: Report) -> str:
    results = list(report.results)
    if report.exit_status == ExitStatus.FAILED:
        verdict = "FAILED"
    elif report.exit_status == ExitStatus.CONFORMS:
        known = any(result.status == "known" for result in results)
        verdict = "CONFORMS, with known deviations" if known else "CONFORMS"
    elif report.complete and not any(r.checked or r.status == "error" for r in results):
        verdict = "COULD NOT CHECK, as the selection has nothing to run"
    else:
        verdict = "COULD NOT CHECK"
    if not report.complete:
        verdict += " (the run is incomplete)"
    if not results:
        return verdict
    counts = ", ".join(f"{count} {status}" for status, count in tally(results, report.strict_range))
    return f"{verdict}: {counts}; {counted(sum(result.cases for result in results), 'case')}"


def replay_command(result: Result, finding: Finding, folder: Path) -> str:
    words = ["gradoracle", "replay", str(folder / finding.counterexample)]
    return shlex.join(words + (["--backend", result.adapter] if result.adapter else []))


def failure_rows(result: Result, finding: Finding, folder: Path | None) -> list[tuple[str, str]]:
    """A finding as labelled lines that make sense without the source."""
    message = finding.message
    if (result.world_size or 1) > 1:
        message = f"rank {finding.rank}: {message}"
    if finding.ratio is not None:
        bounded = finding.ratio < UNBOUNDED
        size = f"{finding.ratio:.3g} × the allowance" if bounded else "no error is allowed here"
        message += f"   ({size})"
    rows = [("smallest case" if finding.shrunk else "case", finding.case)]
    if finding.traits:
        rows.append(("with", ", ".join(finding.traits)))
    rows.append((finding.output, message))
    if finding.looks_like:
        rows.append(("looks like", finding.looks_like))
    if finding.traceback:
        rows.append(("traceback", _innermost(finding.traceback)))
    if not finding.repeats:
        rows.append(("note", "not repeated on fresh ranks: it depends on earlier calls or timing"))
    if folder is not None:
        rows.append(("replay", replay_command(result, finding, folder)))
    return rows


def failure_text(result: Result, finding: Finding, folder: Path | None, label: str = "FAIL") -> str:
    rows = failure_rows(result, finding, folder)
    width = max(13, *(len(name) for name, _ in rows)) + 3
    lines = [f"{label} {result.id}      {finding.requirement}"]
    for name, text in rows:
        lines.append(f"  {name:<{width}}" + text.replace("\n", "\n  " + " " * width))
    return printable("\n".join(lines))


def printable(text: str) -> str:
    """Make control characters visible, so that a backend's words cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _innermost(traceback: str) -> str:
    lines = [line.strip() for line in traceback.splitlines() if line.strip(" ^~")]
    if "most recent call first" in traceback:
        return "\n".join(lines[:_TRACEBACK_LINES])
    last_frame = max((i for i, line in enumerate(lines) if line.startswith("File ")), default=0)
    return "\n".join(lines[: last_frame + 2][-_TRACEBACK_LINES:])
