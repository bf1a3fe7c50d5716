"""Score the quick profile on the planted faults. Exits 1 if it misses one on some seed."""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np

from benchmarks.catalogue import FAULTS
from benchmarks.cells import BenchCell, cells_of, in_parallel
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.planted import Fault
from benchmarks.tables import print_table
from benchmarks.tolerances import RULES, rejecting
from gradoracle.cases import FORMATS, Observation, quantity_of
from gradoracle.names import DTYPES, FAMILIES
from gradoracle.verdict.judge import Verdict

SCALE_ERRORS = tuple(2**power for power in range(1, 54))
"""In roundoffs. Two of them are one unit in the last place."""


@dataclass
class Score:
    """Of one cell on one seed."""

    caught: dict[Fault, set[str]] = field(default_factory=dict)
    """The rules that catch each fault."""
    scale_errors: list[float] = field(default_factory=list)
    """The smallest that each case catches."""


def score(job: tuple[BenchCell, int, Sequence[Fault]]) -> Score:
    cell, seed, faults = job
    result = Score({fault: set() for fault in faults})
    for trial in cell.quick_trials(seed):
        case, verdict, correct = trial.case, trial.verdict, cell.observe(trial.case)
        # A rule that rejects the correct result too has not told the two apart.
        fair = set(RULES) - rejecting(verdict, correct, cell.dtype)
        for fault, rules in result.caught.items():
            if fair - rules:
                seen = cell.observe(case, fault.name)
                if not are_same(seen, correct):
                    rules |= fair & rejecting(cell.judge(case, seen), seen, cell.dtype)
        if (smallest := _smallest_scale(cell, verdict, correct[0])) < np.inf:
            result.scale_errors.append(smallest)
    return result


def are_same(first: Sequence[Observation], second: Sequence[Observation]) -> bool:
    def content(seen: Observation) -> list[object]:
        both = (*seen.outputs.items(), *seen.witnesses.items())
        return [(name, np.shape(value), np.asarray(value).tobytes()) for name, value in both]

    return list(map(content, first)) == list(map(content, second))


def _smallest_scale(cell: BenchCell, verdict: Verdict, seen: Observation) -> float:
    """The least factor on the main result that fails. Results with no allowance do not count."""
    held, evidence = FORMATS[cell.dtype], cell.subject.prop.evidence
    results = [
        (target, np.asarray(seen.outputs[name]).astype(np.float64))
        for name, expectation in verdict.expected.items()
        if quantity_of(name) in (evidence or ("grad",))
        and (target := expectation.targets[0])
        and target.allowance.any()
    ]

    def fails(error: int) -> bool:
        factor = 1 + error * held.roundoff
        return not all(target.accepts(held.round(values * factor)) for target, values in results)

    return next(filter(fails, SCALE_ERRORS), np.inf) if results else np.inf


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--match", default="", help="only properties whose id has this text")
    options = parser.parse_args()
    faults = [fault for fault in FAULTS if options.match in fault.property_id]
    jobs = [
        (cell, seed, [fault for fault in faults if fault.property_id == property_id])
        for property_id in IMPLEMENTATIONS
        if options.match in property_id
        for cell in cells_of(property_id)
        for seed in range(options.seeds)
    ]
    seeds: defaultdict[tuple[Fault, str], set[int]] = defaultdict(set)
    cells: Counter[tuple[Fault, int]] = Counter()
    scales: defaultdict[tuple[str, str, int], list[float]] = defaultdict(list)
    for (cell, seed, _), result in zip(jobs, in_parallel(score, jobs), strict=True):
        for fault, rules in result.caught.items():
            cells[fault, seed] += "gradoracle" in rules
            for rule in rules:
                seeds[fault, rule].add(seed)
        # Under autocast or TF32, a roundoff of the cell's dtype is another measure.
        in_a_mode = " " in cell.property_id
        for key in (cell.property_id,) if in_a_mode else (cell.family, cell.property_id):
            scales[key, cell.dtype, seed] += result.scale_errors

    def always(some: Sequence[Fault], rule: str) -> int:
        return sum(len(seeds[fault, rule]) == options.seeds for fault in some)

    def scale_on_every_seed(key: str, dtype: str) -> str:
        found = (min(scales[key, dtype, s], default=np.inf) for s in range(options.seeds))
        every = [error for seed in range(options.seeds) for error in scales[key, dtype, seed]]
        return f"{max(found):.0f} ({median_low(every):.0f})" if every else ""

    def fault_row(fault: Fault) -> list[object]:
        failing = " ".join(str(cells[fault, seed]) for seed in range(options.seeds))
        return [fault.property_id, fault.name, *(len(seeds[fault, r]) for r in RULES), failing]

    print_table(
        "Seeds on which each fault is caught",
        ["Property", "Fault", *RULES, "Cells that fail, by seed"],
        map(fault_row, faults),
    )
    groups = {family: [f for f in faults if f.family == family] for family in FAMILIES}
    groups["subtle"] = [fault for fault in faults if fault.subtle]
    groups |= {"held out": [fault for fault in faults if fault.held_out], "all": faults}
    print_table(
        "Faults caught on every seed",
        ["", "Faults", *RULES],
        ([name, len(some), *(always(some, r) for r in RULES)] for name, some in groups.items()),
    )
    print_table(
        "Smallest scale error caught on every seed, in roundoffs (and by the median case)",
        ["", *DTYPES],
        (
            [key, *(scale_on_every_seed(key, dtype) for dtype in DTYPES)]
            for key in (*IMPLEMENTATIONS, *FAMILIES)
        ),
    )
    return int(always(faults, "gradoracle") < len(faults))


if __name__ == "__main__":
    sys.exit(main())
