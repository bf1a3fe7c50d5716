"""For each library, its distinct silent faults, and the releases that have them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from gradoracle.cases.case import counted
from gradoracle.cases.files import write_text
from gradoracle.errors import CouldNotCheck
from gradoracle.reports.folder import report_file
from gradoracle.reports.highlights import is_silent
from gradoracle.reports.markdown import bug_report, escaped, fenced, grid
from gradoracle.reports.model import Finding, KnownDeviation, Report, Result
from gradoracle.reports.overview import Failure

PAGE, DATA = "scoreboard.md", "scoreboard.json"
LEGEND = (
    "`yes`: the release showed the fault. `no`: a cell that shows it on another release ran on "
    "this one without it. A dash: no such cell ran."
)

Seen = Literal["yes", "no"]


class Row(BaseModel, frozen=True):
    summary: str
    on_record: bool
    """If not, the row is a kind of failure, and several rows may share one cause."""
    releases: dict[str, Seen]


class Scoreboard(BaseModel, frozen=True):
    schema_version: int = Field(default=1, alias="schema")
    libraries: dict[str, dict[str, Row]]
    """Each library's faults, by name."""

    def releases_of(self, library: str) -> list[str]:
        found = {release for row in self.libraries[library].values() for release in row.releases}
        return sorted(found, key=_oldest_first)

    def table(self, library: str) -> tuple[list[str], list[list[str]]]:
        releases = self.releases_of(library)
        rows = [
            [name, *(row.releases.get(release, "–") for release in releases)]
            for name, row in self.libraries[library].items()
        ]
        return [library, *releases], rows

    def count(self, library: str) -> str:
        recorded = sum(row.on_record for row in self.libraries[library].values())
        text = counted(recorded, "distinct silent fault")
        if others := len(self.libraries[library]) - recorded:
            text += f", and {counted(others, 'kind')} of silent failure with no entry"
        return text


@dataclass(frozen=True)
class _Sighting:
    report: Report
    folder: Path
    result: Result
    finding: Finding

    @property
    def entry(self) -> KnownDeviation | None:
        return self.report.deviations.get(self.finding.deviation or "")

    @property
    def library(self) -> str:
        return (self.entry and self.entry.library) or self.result.backend


@dataclass(frozen=True)
class Survey:
    """Reports of several releases, side by side."""

    reports: Sequence[Report]
    sightings: Mapping[str, Sequence[_Sighting]]
    """By the name of a fault, newest release first."""

    @classmethod
    def of(cls, paths: Sequence[Path]) -> Self:
        sources = [(Report.read(path), path.parent) for path in map(report_file, paths)]
        reports = [report for report, _ in sources if not report.audit]
        if not any(result.checked for report in reports for result in report.results):
            raise CouldNotCheck("none of these reports holds a cell that was checked")
        current = {
            old: new for r in reports for new, e in r.deviations.items() for old in e.aliases
        }
        found: dict[str, list[_Sighting]] = defaultdict(list)
        for report, folder in sources:
            for result in () if report.audit else report.results:
                for finding in result.findings:
                    own = f"{result.test}, {result.backend}-{result.variant}: {finding.signature}"
                    name = finding.deviation or own
                    found[current.get(name, name)].append(
                        _Sighting(report, folder, result, finding)
                    )
        silent = {
            name: sorted(each, key=_best_example_last)[::-1]
            for name, each in sorted(found.items(), key=lambda f: (not f[1][0].finding.known, f[0]))
            if any(is_silent(seen.result, seen.finding) for seen in each)
        }
        return cls(reports, silent)

    def scoreboard(self) -> Scoreboard:
        libraries: dict[str, dict[str, Row]] = defaultdict(dict)
        for name, sightings in self.sightings.items():
            # An older report may hold older words, and charge another library.
            first = next((s for s in sightings if s.finding.deviation == name), sightings[0])
            libraries[first.library][name] = Row(
                summary=first.entry.summary if first.entry else first.finding.message,
                on_record=first.finding.known,
                releases=self._releases(first.library, sightings),
            )
        return Scoreboard(libraries=dict(sorted(libraries.items())))

    def write(self, folder: Path) -> Scoreboard:
        board = self.scoreboard()
        write_text(folder / PAGE, "\n\n".join(self._sections(board)) + "\n")
        write_text(folder / DATA, board.model_dump_json(by_alias=True, indent=1) + "\n")
        return board

    def _releases(self, library: str, sightings: Sequence[_Sighting]) -> dict[str, Seen]:
        cells = {each.result.id for each in sightings}
        # A cell that fails in another way may hide this fault.
        clear = (
            _release(library, report, result)
            for report in self.reports
            for result in report.results
            if result.id in cells and result.status in ("pass", "known")
        )
        seen: dict[str, Seen] = dict.fromkeys(clear, "no")
        for each in sightings:
            seen[_release(library, each.report, each.result)] = "yes"
        return {release: seen[release] for release in sorted(seen, key=_oldest_first)}

    def _sections(self, board: Scoreboard) -> Iterator[str]:
        yield from ("## Silent faults by release", LEGEND)
        for library, rows in board.libraries.items():
            yield f"### {escaped(library)}: {board.count(library)}"
            yield grid(*board.table(library))
            for name, row in rows.items():
                yield f"#### {escaped(name)}"
                yield escaped(row.summary)
                yield "<details><summary>Bug report, ready to paste</summary>"
                yield fenced(self._bug_report(name, row), "markdown")
                yield "</details>"

    def _bug_report(self, name: str, row: Row) -> str:
        shown = self.sightings[name][0]
        failure = Failure(shown.result, shown.finding, "fail", (), ())
        having = ", ".join(release for release, seen in row.releases.items() if seen == "yes")
        facts = {"Seen in": f"{shown.library} {having}"}
        if entry := shown.entry:
            words = {
                "In short": entry.summary,
                "Cause": entry.cause,
                "Workaround": entry.workaround,
            }
            facts = words | facts | {"Reported at": entry.upstream or ""}
        title, rest = bug_report(shown.report, failure, shown.folder).split("\n\n", 1)
        lines = (f"**{label}:** {escaped(text)}" for label, text in facts.items() if text)
        return "\n\n".join([title, *lines, rest])


def _release(library: str, report: Report, result: Result) -> str:
    """A fault may show through another backend, in a run that does not name its own library."""
    if library == result.backend:
        return result.backend_version or "unknown"
    versions = report.runs_of(result)[0].versions
    return versions.get(library) or f"under {result.backend} {result.backend_version}"


def _oldest_first(release: str) -> tuple[bool, list[int], str]:
    return not release[:1].isdigit(), [int(n[:9]) for n in re.findall("[0-9]+", release)], release


def _best_example_last(seen: _Sighting) -> tuple[object, ...]:
    is_direct = seen.result.backend == seen.library
    newness = _oldest_first(seen.result.backend_version or "")
    return is_silent(seen.result, seen.finding), is_direct, newness, -len(seen.finding.traits)
