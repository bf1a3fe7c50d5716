"""One report from those of several jobs or machines."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from gradoracle.cases.counterexample import Counterexample
from gradoracle.errors import BadInput
from gradoracle.reports.folder import report_file
from gradoracle.reports.model import Finding, Report, Result, Run

_WORST_FIRST = ("fail", "error", "known", "pass", "unsupported", "not-run")
_COUNTS = ("cases", "weak_cases", "excused_cases", "passed_cases", "seconds")
_TALLIES = ("refused_cases", "unjudged_outputs", "traits_reached", "traits_passed")
_SETS = ("notes", "stale_deviations", "absent_deviations", "deviations_in_force")


def merge(reports: Sequence[Report]) -> Report:
    """A cell that several reports hold gets the worst of their statuses."""
    runs: list[Run] = []
    cells: dict[str, Result] = {}
    for report in reports:
        known = list(runs)
        runs += [run for run in report.runs if run not in runs]
        for result in report.results:
            own = report.runs_of(result)
            result = result.model_copy(update={"runs": tuple(map(runs.index, own))})
            earlier = cells.get(result.id)
            # A report that is given twice, or is already part of another, counts once.
            repeated = earlier and all(run in known for run in own)
            if earlier is None:
                cells[result.id] = result
            elif not repeated or _rank(result) < _rank(earlier):
                cells[result.id] = _combined(earlier, result)
    results = [cells[name] for name in sorted(cells)]
    missing = _missing_shards(runs)
    return Report(
        complete=all(report.complete for report in reports) and not missing,
        missing_shards=missing,
        runs=tuple(runs),
        results=tuple(result for result in results if not _ran_elsewhere(result, results)),
        deviations={name: entry for r in reports for name, entry in r.deviations.items()},
        audit=reports[0].audit if len(reports) == 1 else None,
    )


def _missing_shards(runs: Sequence[Run]) -> tuple[str, ...]:
    """Jobs with other flags or other backends installed split other plans, and leave gaps."""
    given: dict[tuple[str, int, int, str], set[int]] = defaultdict(set)
    for run in runs:
        if run.shard:
            given[run.shard.plan, run.shard.count, run.seed, run.profile].add(run.shard.index)
    return tuple(
        f"{index}/{count}" + (f" of plan {plan}, seed {seed}" if len(given) > 1 else "")
        for (plan, count, seed, _), indices in given.items()
        for index in range(1, count + 1)
        if index not in indices
    )


def merge_files(paths: Sequence[Path], target: Path) -> tuple[Report, list[Path]]:
    """Merge, and copy the counterexamples into `target`. Also returns those that are missing."""
    sources = [(Report.read(path), path.parent) for path in map(report_file, paths)]
    missing: list[Path] = []
    try:
        gathered = [_gathered(report, folder, target, missing) for report, folder in sources]
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from error
    return merge(gathered), missing


def _gathered(report: Report, source: Path, target: Path, missing: list[Path]) -> Report:
    def moved(finding: Finding) -> Finding:
        if not finding.counterexample:  # An audit's.
            return finding
        path = source / finding.counterexample
        if not path.exists():
            missing.append(path)
            return finding
        # Read and written again, so that nothing but a counterexample can be carried along.
        copy = Counterexample.read(path).write_into(target / "cases")
        return finding.model_copy(update={"counterexample": copy.relative_to(target).as_posix()})

    results = tuple(
        result.model_copy(update={"findings": tuple(map(moved, result.findings))})
        for result in report.results
    )
    return report.model_copy(update={"results": results})


def _rank(result: Result) -> int:
    return _WORST_FIRST.index(result.status)


def _ran_elsewhere(result: Result, results: Sequence[Result]) -> bool:
    absent = result.variant is None and result.status == "not-run"
    return absent and any(other.checked and result.stands_for(other) for other in results)


def _combined(first: Result, second: Result) -> Result:
    worse, other = sorted((first, second), key=_rank)
    if not other.cases:
        return worse
    if worse.backend_version != other.backend_version:
        note = f"another report has {other.status} here, on version {other.backend_version}"
        return worse.model_copy(update={"notes": (*worse.notes, note)})
    ours, theirs = dict(worse), dict(other)
    fields = {name: ours[name] + theirs[name] for name in _COUNTS}
    fields |= {name: dict(Counter(ours[name]) + Counter(theirs[name])) for name in _TALLIES}
    fields |= {name: tuple(sorted({*ours[name], *theirs[name]})) for name in (*_SETS, "runs")}
    ratios = [ratio for ratio in (worse.worst_ratio, other.worst_ratio) if ratio is not None]
    for name in ("traits_not_reached", "traits_refused", "traits_not_applied"):
        fields[name] = tuple(sorted({*ours[name], *theirs[name]} - set(fields["traits_reached"])))
    fields |= {
        "worst_ratio": max(ratios, default=None),
        "orders": (other.orders | worse.orders)
        if other.orders and worse.orders is not None
        else worse.orders,
        "replayed": other.replayed | worse.replayed,
        "expired_deviations": other.expired_deviations | worse.expired_deviations,
        "findings": _distinct([*worse.findings, *other.findings]),
        "code_digest": worse.code_digest if worse.code_digest == other.code_digest else None,
    }
    return worse.model_copy(update=fields)


def _distinct(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    kept: dict[object, Finding] = {}
    for finding in findings:
        key = finding.deviation or (finding.requirement, finding.signature, finding.traits)
        if twin := kept.get(key):
            both = {"cases": twin.cases + finding.cases, "spoiled": twin.spoiled | finding.spoiled}
            if twin.shared_traits and finding.shared_traits is not None:
                both["shared_traits"] = tuple(
                    sorted({*twin.shared_traits} & {*finding.shared_traits})
                )
            finding = twin.model_copy(update=both)
        kept[key] = finding
    return tuple(kept.values())
