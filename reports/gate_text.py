"""The gate's verdict, for a terminal and as Markdown."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gradoracle.cases.case import counted
from gradoracle.errors import ExitStatus
from gradoracle.reports.gate import Change, Comparison, Kind
from gradoracle.reports.markdown import escaped, fenced
from gradoracle.reports.wording import failure_text, printable

_MOST_CELLS_LISTED = 12


def print_comparison(console: Console, comparison: Comparison, folder: Path) -> None:
    """`folder` is the candidate's, where its counterexamples are."""
    for change, lines in _blocks(comparison, folder):
        block = Text(printable("\n".join(lines)))
        style = "bold red" if change.trips else "green" if change.kind is Kind.FIXED else "yellow"
        block.stylize(style, 0, len(_label(change)))
        console.print(block, end="\n\n")
    for line in _versions(comparison):
        console.print(printable(line))
    passed = comparison.exit_status == ExitStatus.CONFORMS
    console.print(Text(verdict(comparison), "bold green" if passed else "bold red"))


def comparison_markdown(comparison: Comparison, folder: Path) -> str:
    parts = [f"## gradoracle: {escaped(verdict(comparison))}"]
    parts += [escaped(line) for line in _versions(comparison)]
    parts += [fenced("\n".join(lines)) for _, lines in _blocks(comparison, folder)]
    return "\n\n".join(parts) + "\n"


def verdict(comparison: Comparison) -> str:
    if comparison.exit_status == ExitStatus.COULD_NOT_CHECK:
        return "GATE COULD NOT CHECK: no cell was checked in both reports"
    cells: dict[str, set[str | None]] = defaultdict(set)
    for change in comparison.changes:
        cells[_label(change).lower()].add(change.result.id if change.result else None)
    counts = [
        label if None in ids else f"{label} in {counted(len(ids), 'cell')}"
        for label, ids in cells.items()
    ]
    failing = sum(result.status == "fail" for result in comparison.candidate.results)
    passed = comparison.exit_status == ExitStatus.CONFORMS
    if passed and failing:
        counts.append(f"{counted(failing, 'cell')} still failing")
    summary = "; ".join([*counts, f"{counted(comparison.compared, 'cell')} compared"])
    return f"GATE {'PASSED' if passed else 'FAILED'}: {summary}"


def _label(change: Change) -> str:
    tolerated = change.kind in (Kind.NEW_FAILURE, Kind.NEW_DEVIATION) and not change.trips
    return change.kind.value.upper() + (" (RANGE)" if tolerated else "")


def _blocks(comparison: Comparison, folder: Path) -> Iterator[tuple[Change, list[str]]]:
    """Changes that read alike share a block. Every cell that trips the gate is named."""
    alike: dict[tuple[object, ...], list[Change]] = defaultdict(list)
    for change in comparison.changes:
        result = change.result
        where = (result.test, result.backend, result.variant) if result and change.finding else None
        alike[change.kind, change.trips, change.detail, where].append(change)
    for changes in alike.values():
        first = min(changes, key=lambda c: len(c.finding.traits) if c.finding else 0)
        ids = list(dict.fromkeys(change.result.id for change in changes if change.result))
        shown = ids if first.trips else ids[:_MOST_CELLS_LISTED]
        lines = [f"{_label(first)}  {first.detail}", *(f"  {name}" for name in shown)]
        if len(ids) > len(shown):
            lines.append(f"  and {counted(len(ids) - len(shown), 'more cell')}")
        if first.result and first.finding:
            example = failure_text(first.result, first.finding, folder, "as in").splitlines()
            lines += [f"  {line}" for line in example[len(ids) == 1 :]]
        yield first, lines


def _versions(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.baseline.versions, comparison.candidate.versions
    for name in before:
        if after.get(name, before[name]) != before[name]:
            yield f"{name}: baseline {before[name]}, candidate {after[name]}"
