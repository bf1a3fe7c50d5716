"""Add counterexamples to `rare/`, with what the real library gives for them.

python tests/known/record_rare.py NAME COUNTEREXAMPLE.json
"""

import json
import sys
from pathlib import Path

from gradoracle.cases.counterexample import Counterexample
from gradoracle.engine.replay import find_cell
from gradoracle.engine.stored import stored_case
from gradoracle.ranks.pool import RankPool

FACTS = ("conventions", "formats", "orders", "unobserved")


def written(arrays):
    return {n: a if a is None else [a.dtype.name, a.shape, a.tolist()] for n, a in arrays.items()}


def record(name, path):
    stored = Counterexample.read(path)
    case, cell = stored_case(stored, path), stored.cell
    with RankPool("cpu") as ranks:
        runnable = find_cell(stored, [cell.backend], ranks)
        seen = ranks.run(cell.backend, runnable.variant_index, cell.world_size, case)
    run = {
        "stored": json.loads(path.read_bytes()),
        "facts": {each: getattr(runnable.variant, each) for each in FACTS},
        "ranks": [[written(each.outputs), written(each.witnesses)] for each in seen],
    }
    Path(__file__).with_name("rare").joinpath(f"{name}.json").write_text(json.dumps(run) + "\n")


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
