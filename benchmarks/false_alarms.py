"""Run correct implementations, in every style, on many cases. Exits 1 on a false alarm."""

import argparse
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from random import Random

from benchmarks.cells import BenchCell, cells_of, in_parallel
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.machine import STYLES
from benchmarks.tables import print_table, share
from benchmarks.tolerances import RULES, TOLERANCES, rejecting
from gradoracle.cases.counterexample import Counterexample
from gradoracle.engine.generation import Generator
from gradoracle.names import DTYPES, FAMILIES

_WORLD_SIZES = (1, 2, 3, 4)
_ALARMS = Path("gradoracle-report/false-alarms")


@dataclass
class Score:
    counts: Counter[str] = field(default_factory=Counter)
    worst_ratio: float = 0.0
    alarms: list[str] = field(default_factory=list)

    def add(self, other: "Score") -> None:
        self.counts += other.counts
        self.worst_ratio = max(self.worst_ratio, other.worst_ratio)
        self.alarms += other.alarms

    def row(self) -> list[object]:
        cases = self.counts["cases"]
        weak, ratio = share(self.counts["weak"], cases), f"{self.worst_ratio:.2f}"
        fixed = [share(self.counts[rule], cases) for rule in TOLERANCES]
        return [f"{cases:,}", weak, ratio, self.counts["gradoracle"], *fixed]


def score(job: tuple[BenchCell, int, int]) -> Score:
    """Each case is distinct within its cell, and is run in one style."""
    cell, count, seed = job
    subject, result = cell.subject, Score()
    space = subject.prop.space(subject.variant, subject.cell.dtype, cell.world_size)
    name = f"{seed}/{subject.cell.id}"
    random = Random(name)
    for drawn in islice(Generator(subject.prop.cases(space), name, count), count):
        style = random.choice(STYLES)
        observations = cell.observe(drawn.case, style=style)
        verdict = cell.judge_of(style)(drawn.case, observations)
        result.counts.update(["cases", *["weak"] * verdict.weak])
        result.counts.update(rejecting(verdict, observations, cell.dtype))
        result.worst_ratio = max(result.worst_ratio, verdict.worst_ratio)
        for first in verdict.mismatches[:1]:
            stored = Counterexample(
                cell=subject.cell,
                backend_version="0",
                signature=first.signature,
                message=f"{first.output}: {first.message}",
                case=drawn.case.to_json(),
            )
            where = f"{subject.cell.id} {style} {stored.write_into(_ALARMS)}"
            result.alarms.append(f"{where}: {first.output} {first.message} ({first.ratio})")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=102_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match", default="", help="only properties whose id has this text")
    options = parser.parse_args()
    cells = [c for p in IMPLEMENTATIONS if options.match in p for c in cells_of(p, _WORLD_SIZES)]
    # Families get equal shares, and within one, cells get what the quick profile gives them.
    budgets: Counter[str] = Counter()
    for cell in cells:
        budgets[cell.family] += cell.quick_budget
    each = options.cases / len(budgets)
    jobs = [(c, round(each * c.quick_budget / budgets[c.family]) or 1, options.seed) for c in cells]
    scores: defaultdict[str, Score] = defaultdict(Score)
    for cell, result in zip(cells, in_parallel(score, jobs), strict=True):
        for key in (cell.property_id, cell.family, cell.dtype, "all"):
            scores[key].add(result)
        print(*result.alarms[:3], sep="\n", end="\n" * bool(result.alarms), flush=True)
    header = ["", "Cases", "Weak", "Worst error ÷ allowance", *RULES]
    for title, keys in (("By property", IMPLEMENTATIONS), ("Totals", [*FAMILIES, *DTYPES, "all"])):
        print_table(title, header, ([key, *scores[key].row()] for key in keys if key in scores))
    return int(bool(scores["all"].alarms))


if __name__ == "__main__":
    sys.exit(main())
