"""Live progress and the final summary, in a terminal or a CI log."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from gradoracle.cases.case import counted
from gradoracle.errors import ExitStatus
from gradoracle.names import FAMILIES
from gradoracle.reports.model import Finding, Report, Result
from gradoracle.reports.wording import failure_text, headline, printable, shown_status, tally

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


def plain_console(*, stderr: bool = False) -> Console:
    """A console that never reads text as markup, and never breaks a command across lines."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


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
        counts = ", ".join(f"{n} {status}" for status, n in tally(self._results, strict_range))
        self._bar.update(self._task, completed=done, description=counts)
        step = max(_LOG_STEPS, self._total // _LOG_STEPS)
        if not self._console.is_terminal and done % step == 0:
            self._console.print(f"{done}/{self._total} cells: {counts}")

    def stop(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()


def print_summary(console: Console, report: Report, folder: Path) -> None:
    if report.results:
        console.print(_matrix(report), soft_wrap=False)
    for block in (*_asides(report), *_failures(report, folder)):
        console.print(block, end="\n\n")
    style = "bold green" if report.exit_status == ExitStatus.CONFORMS else "bold red"
    console.print(Text(headline(report), style))
    for run in report.runs:
        where = printable(str(folder / "report.json"))
        console.print(f"profile {run.profile}, seed {run.seed}, {run.seconds:.0f} s; {where}")


def _matrix(report: Report) -> Table:
    families = [name for name in FAMILIES if any(r.family == name for r in report.results)]
    table = Table("backend", *families, box=box.SIMPLE_HEAD, pad_edge=False)
    for backend in sorted({result.backend for result in report.results}):
        own = [result for result in report.results if result.backend == backend]
        entries = []
        for family in families:
            counts = tally([r for r in own if r.family == family], report.strict_range)
            parts = [Text(f"{count} {status}", _STYLES[status]) for status, count in counts]
            entries.append(Text("\n" if len(families) > 2 else ", ").join(parts) or Text("-"))
        table.add_row(Text(printable(f"{backend} {own[0].backend_version or ''}")), *entries)
    return table


def _asides(report: Report) -> Iterator[Text]:
    met: dict[str, list[tuple[Result, Finding]]] = defaultdict(list)
    unchecked: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in report.results:
        for finding in result.findings:
            if finding.deviation:
                met[finding.deviation].append((result, finding))
        if result.reason and result.status != "unsupported":
            label = "NOT RUN" if result.status == "not-run" else "ERROR"
            unchecked[label, result.reason].append(result)
    known = []
    for name, pairs in sorted(met.items()):
        excused, cases = sum(f.cases for _, f in pairs), sum(r.cases for r, _ in pairs)
        share = f"{excused} of {cases} cases in {counted(len(pairs), 'cell')}"
        known.append(_labelled("KNOWN", f"{name} ({share})", "yellow"))
    for result in report.results:
        for name in result.stale_deviations:
            text = f"{name}: its counterexample no longer fails that way; update or remove it"
            known.append(_labelled("STALE", text, "yellow"))
    if known:
        yield Text("\n").join(known)
    for (label, reason), results in unchecked.items():
        first = results[0]
        more = f" and {counted(len(results) - 1, 'more cell')}" if len(results) > 1 else ""
        subject = first.backend if first.variant is None else first.id + more
        yield _labelled(
            label, f"{subject}: {reason}", "bold magenta" if label == "ERROR" else "dim"
        )


def _failures(report: Report, folder: Path) -> Iterator[Text]:
    """One block for each kind of failure; cells that fail alike are listed under the smallest."""
    alike: dict[tuple[object, ...], list[tuple[Result, Finding]]] = defaultdict(list)
    for result in report.results:
        for finding in result.findings:
            if not finding.known:
                test = result.id.partition("[")[0]
                key = (test, result.backend, result.variant, finding.signature)
                alike[key].append((result, finding))
    for pairs in alike.values():
        result, finding = min(pairs, key=lambda p: (len(p[1].traits), p[0].world_size or 0))
        status = shown_status(result, report.strict_range)
        label = "FAIL" if status == "fail" else "RANGE"
        block = Text(failure_text(result, finding, folder, label))
        block.stylize(_STYLES[status], 0, len(label))
        others = sorted({other.id for other, _ in pairs} - {result.id})
        if others:
            shown = " ".join("[" + other.partition(", ")[2] for other in others[:3])
            more = f" and {len(others) - 3} more" if len(others) > 3 else ""
            block.append(f"\n  also in         {shown}{more}", "dim")
        yield block


def _labelled(label: str, text: str, style: str) -> Text:
    return Text.assemble((label, style), " ", printable(text))
