"""The sentences that every renderer shares."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from gradoracle.cases.case import counted
from gradoracle.errors import ExitStatus
from gradoracle.reports.model import (
    UNBOUNDED,
    Finding,
    KnownDeviation,
    Report,
    Result,
    Run,
    WrongQuantity,
)

STATUS_ORDER = ("fail", "range fail", "error", "known", "pass", "unsupported", "not-run")
STALE_ADVICE = "its counterexample no longer fails that way; update or remove it"
_TRACEBACK_LINES = 6
_MOST_SHARDS_NAMED = 4
_VAGUE = (": wrong values", ": zeros")


def shown_status(result: Result, strict_range: bool) -> str:
    """The status, setting apart a failure that does not fail the run."""
    tolerated = result.status == "fail" and not result.fails_run(strict_range)
    return "range fail" if tolerated else result.status


def tally(results: Iterable[Result], strict_range: bool) -> list[tuple[str, int]]:
    counts = Counter(shown_status(result, strict_range) for result in results)
    return [(status, counts[status]) for status in STATUS_ORDER if counts[status]]


def counts_text(results: Iterable[Result], strict_range: bool) -> str:
    return ", ".join(f"{count} {status}" for status, count in tally(results, strict_range))


def verdict(report: Report) -> str:
    results = report.results
    if report.exit_status == ExitStatus.FAILED:
        words = "FAILED"
    elif report.exit_status == ExitStatus.CONFORMS:
        known = any(result.status == "known" for result in results)
        words = "CONFORMS, with known deviations" if known else "CONFORMS"
    elif report.complete and not any(r.checked or r.status == "error" for r in results):
        words = "COULD NOT CHECK, as the selection has nothing to run"
    else:
        words = "COULD NOT CHECK"
    if report.complete:
        return words
    left = sum(run.cells_left or 0 for run in report.runs)
    short = f", {counted(left, 'cell')} short" if left else ""
    if missing := report.missing_shards:
        more = f" and {len(missing) - _MOST_SHARDS_NAMED} more" * (
            len(missing) > _MOST_SHARDS_NAMED
        )
        short += f": it lacks shard {'; '.join(missing[:_MOST_SHARDS_NAMED])}{more}"
    return f"{words} (the run is incomplete{short})"


def headline(report: Report) -> str:
    if not report.results:
        return verdict(report)
    cases = counted(sum(result.cases for result in report.results), "case")
    if refused := sum(result.refused for result in report.results):
        cases += f", and {refused} refused"
    return f"{verdict(report)}: {counts_text(report.results, report.strict_range)}; {cases}"


def run_text(run: Run) -> str:
    examples = f", {counted(run.examples, 'case')} a cell" if run.examples else ""
    strict = ", strict range" if run.strict_range else ""
    shard = f", shard {run.shard.index}/{run.shard.count}" if run.shard else ""
    return f"profile {run.profile}{examples}{strict}{shard}, seed {run.seed}, {run.seconds:.0f} s"


def expiry_text(result: Result, versions: str) -> str:
    return (
        f"it has expired: it is for {result.backend} {versions}, and this is "
        f"{result.backend_version}; widen its versions if the fault is still there"
    )


def blind_spot_text(entry: KnownDeviation | None) -> str:
    """Empty for an entry that excuses only what it predicts."""
    if not (entry and entry.blind_spots):
        return ""
    quantities = dict.fromkeys(signature.rpartition(": ")[0] for signature in entry.blind_spots)
    return f"blind spot: it would also excuse a second fault in {', '.join(quantities)}"


def replay_command(result: Result, finding: Finding, folder: Path) -> str:
    if finding.replay:
        return shlex.join(["gradoracle", *finding.replay])
    words = ["gradoracle", "replay", str(folder / finding.counterexample)]
    words += ["--share-device"] * result.share_device
    return shlex.join(words + (["--backend", result.adapter] if result.adapter else []))


def failure_rows(result: Result, finding: Finding, folder: Path | None) -> list[tuple[str, str]]:
    """A finding as labelled lines that make sense without the source."""
    if result.family == "audit":
        return [("found", finding.message), *finding.details]
    first, *rest = finding.wrong or (_own_quantity(finding),)
    rows = [(first.requirement, first.sentence)] if first.sentence else []
    rows.append(("smallest case" if finding.shrunk else "case", finding.case))
    if finding.traits:
        rows.append(("with", ", ".join(finding.traits)))
    rows.append((first.output, _measured(result, first)))
    if finding.passes_with:
        rows.append(("passes with", finding.passes_with))
    # Beside a convention that accounts for every value, a guess at a lost part would mislead.
    guesses = not (finding.passes_with and finding.signature.endswith(_VAGUE))
    if first.looks_like and guesses:
        rows.append(("looks like", first.looks_like))
    if first.output != finding.output:
        origin = _own_quantity(finding)
        rows.append(("first wrong", f"{origin.output}: {_measured(result, origin)}"))
        if guesses and origin.looks_like not in (None, first.looks_like):
            rows.append(("that looks like", str(origin.looks_like)))
    if others := [f"{q.output} ({q.requirement})" for q in rest if q.output != finding.output]:
        rows.append(("also wrong", ", ".join(others)))
    if finding.traceback:
        rows.append(("traceback", _innermost(finding.traceback)))
    if not finding.repeats:
        rows.append(("note", "not repeated on fresh ranks: it depends on earlier calls or timing"))
    if folder is not None:
        rows.append(("replay", replay_command(result, finding, folder)))
    return rows


def requirements_text(finding: Finding) -> str:
    """That of the most serious wrong quantity, and that of the first."""
    most_serious = [quantity.requirement for quantity in finding.wrong[:1]]
    return ", ".join(dict.fromkeys([*most_serious, finding.requirement]))


def failure_text(
    result: Result,
    finding: Finding,
    folder: Path | None,
    label: str = "FAIL",
    more_rows: Sequence[tuple[str, str]] = (),
) -> str:
    rows = [*failure_rows(result, finding, folder), *more_rows]
    width = max(13, *(len(name) for name, _ in rows)) + 3
    lines = [f"{label} {result.id}      {requirements_text(finding)}"]
    for name, text in rows:
        lines.append(f"  {name:<{width}}" + text.replace("\n", "\n  " + " " * width))
    return printable("\n".join(lines))


def audit_failure_text(result: Result, finding: Finding, rows: list[tuple[str, str]]) -> str:
    width = max((len(name) for name, _ in rows), default=0) + 3
    lines = [f"{result.variant}: {finding.message}      [{finding.signature}]"]
    lines += [
        f"  {name:<{width}}" + text.replace("\n", "\n  " + " " * width) for name, text in rows
    ]
    return printable("\n".join(lines))


def printable(text: str) -> str:
    """Make control characters visible, so that a backend's words cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _own_quantity(finding: Finding) -> WrongQuantity:
    """The output that gave a finding its signature."""
    not_finite = any(each.endswith(": not finite") for each in finding.signatures)
    own = WrongQuantity.model_validate(finding, from_attributes=True)
    return own.model_copy(update={"ratio": None}) if not_finite else own


def _measured(result: Result, quantity: WrongQuantity) -> str:
    message = quantity.message
    if (result.world_size or 1) > 1:
        message = f"rank {quantity.rank}: {message}"
    if quantity.ratio is None:
        return message
    bounded = quantity.ratio < UNBOUNDED
    size = f"{quantity.ratio:.3g} × the allowance" if bounded else "no error is allowed here"
    return f"{message}   ({size})"


def _innermost(traceback: str) -> str:
    lines = [line.strip() for line in traceback.splitlines() if line.strip(" ^~")]
    if "most recent call first" in traceback:
        return "\n".join(lines[:_TRACEBACK_LINES])
    last_frame = max((i for i, line in enumerate(lines) if line.startswith("File ")), default=0)
    return "\n".join(lines[: last_frame + 2][-_TRACEBACK_LINES:])
