"""Live progress and the final summary, in a terminal or a CI log."""

import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from gradoracle.cases.case import counted
from gradoracle.errors import ExitStatus
from gradoracle.names import LEFT_TO_STANDARD
from gradoracle.reports import highlights, overview
from gradoracle.reports.entry import SUGGESTIONS
from gradoracle.reports.model import Report, Result
from gradoracle.reports.wording import (
    blind_spot_text,
    counts_text,
    failure_text,
    headline,
    printable,
    run_text,
    tally,
)

if TYPE_CHECKING:
    from gradoracle.reports.scoreboard import Scoreboard

_STYLES = {
    "pass": "green",
    "fail": "bold red",
    "range fail": "yellow",
    "error": "bold magenta",
    "known": "yellow",
    "unsupported": "dim",
    "not-run": "dim",
}
_LOG_STEPS = 10
_WIDEST_TEXT = 100
_ROUTINE_CAVEATS = {
    "order": "some allowances are wider, for a declared order of evaluation",
    "unjudged": "some outputs were left out, as no allowance could be derived",
}


def plain_console(*, stderr: bool = False) -> Console:
    """A console that never reads text as markup, and never breaks a command across lines."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def warn(warning: str | None) -> None:
    if warning:
        print(printable(f"warning: {warning}"), file=sys.stderr)


class LiveProgress:
    """A bar on a terminal; in a log, a line for each tenth of the run."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._results: list[Result] = []
        self._total = 0
        self._bar = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("importing the backends", total=None)
        self._bar.start()

    def expect(self, total: int) -> None:
        self._total = total
        self._bar.update(self._task, total=total, description="")

    def advance(self, result: Result, strict_range: bool) -> None:
        self._results.append(result)
        done = len(self._results)
        counts = counts_text(self._results, strict_range)
        self._bar.update(self._task, completed=done, description=counts)
        step = max(_LOG_STEPS, self._total // _LOG_STEPS)
        if not self._console.is_terminal and done % step == 0:
            self._console.print(f"{done}/{self._total} cells: {counts}")

    def stop(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()


def print_summary(console: Console, report: Report, folder: Path, *, verbose: bool = False) -> None:
    if report.results:
        console.print(_matrix(report), soft_wrap=False)
    for block in (
        *_asides(report, verbose),
        *_known(report, verbose, console.width),
        *_failures(report, folder),
    ):
        console.print(block, end="\n\n")
    if overview.failures(report):
        console.print(printable(f"To record a failure as known, see {folder / SUGGESTIONS}"))
    style = "bold green" if report.exit_status == ExitStatus.CONFORMS else "bold red"
    console.print(Text(headline(report), style))
    runs = run_text(report.runs[0]) if len(report.runs) == 1 else f"{len(report.runs)} runs"
    console.print(printable(f"{runs}; {folder / 'report.html'}"))


def print_scoreboard(console: Console, board: "Scoreboard", page: Path) -> None:
    for library in board.libraries:
        header, rows = board.table(library)
        columns = (Column(Text(printable(name)), overflow="fold") for name in header)
        table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name, *marks in rows:
            table.add_row(Text(printable(name)), *(Text(m, "yellow" * (m == "yes")) for m in marks))
        console.print(table, soft_wrap=False)
        console.print(printable(f"{library}: {board.count(library)}"))
    what = "Each with a bug report" if board.libraries else "No release showed a silent fault"
    console.print(printable(f"\n{what}: {page}"))


def _matrix(report: Report) -> Table:
    # Families go down and not across, since a CI log is 80 columns wide.
    columns = (Column(name, overflow="fold") for name in ("backend", "family", "cells"))
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for backend in sorted({result.backend for result in report.results}):
        label = f"{backend} {report.versions.get(backend, '')}"
        for family in overview.families(report):
            own = (r for r in report.results if (r.backend, r.family) == (backend, family))
            if counts := tally(own, report.strict_range):
                parts = (Text(f"{count} {status}", _STYLES[status]) for status, count in counts)
                table.add_row(
                    Text(printable(label)), Text(printable(family)), Text(", ").join(parts)
                )
                label = ""
    return table


def _known(report: Report, verbose: bool, width: int) -> Iterator[Text]:
    met = overview.deviations_met(report)
    # Beside a new failure, they would only be in the way.
    is_quiet = report.exit_status == ExitStatus.FAILED
    shown = met if verbose else [] if is_quiet else highlights.most_pressing(met)
    if shown and not verbose:
        yield Text("These known faults give a wrong result with no error:")
    for each in shown:
        yield _fault(each, report, min(width, _WIDEST_TEXT))
    if rest := [each for each in met if each not in shown]:
        silent = sum(any(highlights.is_silent(*cell) for cell in each.cells) for each in rest)
        blind = sum(bool(blind_spot_text(each.entry)) for each in rest)
        kinds = f"{silent} silent" + (f", {blind} with a blind spot" if blind else "")
        count = counted(len(rest), "more known fault" if shown else "known fault")
        yield _labelled("KNOWN", f"{count} ({kinds}). --verbose lists all.", "yellow")


def _fault(met: overview.Met, report: Report, width: int) -> Text:
    library = highlights.library_of(met)
    title = f"{library} {report.versions.get(library, '')}".strip()
    block = _labelled("KNOWN", f"{title}: {met.name} ({met.share})", "yellow")
    entry = met.entry
    words = [entry.summary, f"Workaround: {entry.workaround}"] if entry else []
    for text in filter(None, [*words, blind_spot_text(entry)]):
        plain = printable(text).replace("`", "")
        lines = textwrap.wrap(plain, max(width - 2, 20), break_on_hyphens=False)
        block.append("".join(f"\n  {line}" for line in lines))
    return block


def _caveats(report: Report, verbose: bool) -> Iterator[Text]:
    """Refusals and transports are always spelled out, since they are news about this run."""
    caveats = overview.caveats(report.results)
    routine = () if verbose else _ROUTINE_CAVEATS
    for label, backend, text in caveats:
        if label not in routine:
            yield _labelled(label.upper(), f"{backend}: {text}", "yellow")
    for label in routine:
        if backends := dict.fromkeys(backend for own, backend, _ in caveats if own == label):
            text = f"{', '.join(backends)}: {_ROUTINE_CAVEATS[label]}"
            yield _labelled(label.upper(), text, "yellow")


def _asides(report: Report, verbose: bool) -> Iterator[Text]:
    stale = [
        _labelled("STALE", f"{name}: {advice}", "yellow")
        for name, (_, advice) in overview.stale_entries(report).items()
    ]
    by_reason: dict[tuple[str, str], list[overview.Unchecked]] = defaultdict(list)
    checked_any, slow = any(result.checked for result in report.results), 0
    for group in overview.unchecked(report):
        if group.reason.endswith(LEFT_TO_STANDARD) and checked_any and not verbose:
            slow += len(group.results)
        elif group.status != "unsupported" or not checked_any:
            by_reason[group.status, group.reason].append(group)
    left_out = f"{counted(slow, 'cell')} that would take longer{LEFT_TO_STANDARD}"
    unchecked = [_labelled("NOT RUN", left_out, _STYLES["not-run"])] if slow else []
    for (status, reason), groups in by_reason.items():
        first = groups[0]
        about = ", ".join(dict.fromkeys(group.backend for group in groups))
        if len(groups) == 1 and first.results[0].variant:
            about = first.extent
        label = status.upper().replace("-", " ")
        unchecked.append(_labelled(label, f"{about}: {reason}", _STYLES[status]))
    blocks = (stale, list(_caveats(report, verbose)), unchecked)
    yield from (Text("\n").join(lines) for lines in blocks if lines)


def _failures(report: Report, folder: Path) -> Iterator[Text]:
    # Those that fail the run come last, next to the verdict.
    for failure in sorted(overview.failures(report), key=lambda found: found.status == "fail"):
        label = "FAIL" if failure.status == "fail" else "RANGE"
        block = Text(failure_text(failure.result, failure.finding, folder, label))
        block.stylize(_STYLES[failure.status], 0, len(label))
        if others := failure.others:
            shown = " ".join("[" + other.id.partition(", ")[2] for other in others[:3])
            more = f" and {len(others) - 3} more" if len(others) > 3 else ""
            block.append(printable(f"\n  also in         {shown}{more}"), "dim")
        yield block


def _labelled(label: str, text: str, style: str) -> Text:
    return Text.assemble((label, style), " ", printable(text))
