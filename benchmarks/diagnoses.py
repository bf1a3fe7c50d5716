"""Whether `quick` catches each planted fault of a mesh, and what it calls the first failure.

It stops at the first case that fails, so it is far quicker than `power`. Exits 1 on a miss.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence

from benchmarks.cells import cells_of, in_parallel
from benchmarks.mesh_catalogue import MESH_FAULTS
from benchmarks.planted import Fault
from benchmarks.power import are_same
from benchmarks.tables import print_table

Kinds = tuple[str, ...]
"""The diagnoses of one failure, the most telling first."""


def first_failures(job: tuple[str, int, Sequence[Fault]]) -> dict[Fault, Kinds]:
    property_id, seed, faults = job
    found: dict[Fault, Kinds] = {}
    for cell in sorted(cells_of(property_id), key=lambda cell: cell.dtype != "float32"):
        for trial in cell.quick_trials(seed) if len(found) < len(faults) else ():
            for fault in (each for each in faults if each not in found):
                seen = cell.observe(trial.case, fault.name)
                if not are_same(seen, trial.verdict.observations):
                    for first in cell.judge(trial.case, seen).mismatches[:1]:
                        found[fault] = first.kinds
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--match", default="", help="only properties whose id has this text")
    options = parser.parse_args()
    faults = [fault for fault in MESH_FAULTS if options.match in fault.property_id]
    jobs = [
        (property_id, seed, [fault for fault in faults if fault.property_id == property_id])
        for property_id in dict.fromkeys(fault.property_id for fault in faults)
        for seed in range(options.seeds)
    ]
    failures: defaultdict[Fault, list[Kinds]] = defaultdict(list)
    for found in in_parallel(first_failures, jobs):
        for fault, kinds in found.items():
            failures[fault].append(kinds)

    def row(fault: Fault) -> list[object]:
        every, right = failures[fault], fault.diagnosis
        named = [sum(k[0] == right for k in every), sum(right in k for k in every)]
        called = "; ".join(dict.fromkeys(kinds[0] for kinds in every))
        return [fault.property_id, fault.name, len(every), *(named if right else ["", ""]), called]

    print_table(
        "Seeds on which each fault is caught, and gets its right diagnosis",
        ["Property", "Fault", "Caught", "Named first", "Named at all", "Called"],
        map(row, faults),
    )
    return int(any(len(failures[fault]) < options.seeds for fault in faults))


if __name__ == "__main__":
    sys.exit(main())
