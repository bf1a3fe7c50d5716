"""Which of the known faults that a run met matter most to someone who trains."""

from collections import Counter
from collections.abc import Sequence

from gradoracle.reports.model import Finding, Result
from gradoracle.reports.overview import Met

_MOST_SHOWN = 4
_MOST_FOR_A_LIBRARY = 2
# Every run accumulates and clips, most use these optimizers, and few call the other families.
_RARITY = {"accumulation": 0, "clipping": 0, "normalization": 1}


def is_silent(result: Result, finding: Finding) -> bool:
    """Whether an ordinary input gives a wrong result, with no exception or crash."""
    return result.level == "core" and not finding.signature.startswith("run: ")


def library_of(met: Met) -> str:
    return (met.entry and met.entry.library) or met.cells[0][0].backend


def most_pressing(met: Sequence[Met]) -> list[Met]:
    """A wrong update before a wrong reading, and then what strikes most cases where it can."""
    silent = [each for each in met if each.entry and any(is_silent(*c) for c in each.cells)]
    shown: list[Met] = []
    by_library: Counter[str] = Counter()
    for each in sorted(silent, key=_urgency):
        by_library[library_of(each)] += 1
        if by_library[library_of(each)] <= _MOST_FOR_A_LIBRARY:
            shown.append(each)
    return shown[:_MOST_SHOWN]


def _urgency(met: Met) -> tuple[bool, int, float]:
    silent = [(result, finding) for result, finding in met.cells if is_silent(result, finding)]
    serious = any(wrong.serious for _, finding in silent for wrong in finding.wrong)
    rarity = min(_RARITY.get(result.family, 2) for result, _ in silent)
    struck = sum(finding.cases for _, finding in silent)
    # The further cases keep a fault that showed only in its stored case from seeming common.
    return not serious, rarity, -struck / (sum(result.cases for result, _ in silent) + 20)
