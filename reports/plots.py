"""The geometry of the page's plots. The templates draw them."""

import math
from collections import defaultdict
from dataclasses import dataclass

from gradoracle.reports.model import UNBOUNDED, ErrorMap, Report, Result

TICKS = ((1e-3, "≤0.001"), (1e-2, "0.01"), (0.1, "0.1"), (1.0, "1"), (10.0, "10"), (100.0, "100"))
TICKS_END = (1e3, "≥1000")

_LOWEST, _HIGHEST = math.log10(TICKS[0][0]), math.log10(TICKS_END[0])
_MAP_WIDTH, _MAP_HEIGHT = 384, 192
_LARGEST_SQUARE = 28
_SMALLEST_MARK = 0.2


def position(ratio: float) -> float:
    """Where a ratio lies along the logarithmic axis, in percent. The allowance is at 50."""
    exponent = math.log10(ratio) if ratio > 0 else _LOWEST
    return round(100 * min(max((exponent - _LOWEST) / (_HIGHEST - _LOWEST), 0), 1), 1)


def ratio_text(ratio: float) -> str:
    return "unbounded" if ratio >= UNBOUNDED else f"{ratio:.3g}"


def strips(report: Report) -> dict[tuple[str, str], list[tuple[Result, float]]]:
    """For each backend and family, the worst ratio of each cell."""
    rows = defaultdict(list)
    for result in report.results:
        if result.checked and result.worst_ratio is not None:
            rows[result.backend, result.family].append((result, result.worst_ratio))
    return dict(sorted(rows.items()))


@dataclass(frozen=True)
class Mark:
    """A square in the map of a tensor. It is full where the allowance is exceeded."""

    x: float
    y: float
    side: float
    ratio: float


@dataclass(frozen=True)
class Heatmap:
    width: int
    height: int
    pitch: int
    marks: tuple[Mark, ...]
    pooled: bool
    """Whether a square stands for several elements."""


def heatmap(errors: ErrorMap) -> Heatmap:
    rows, columns = len(errors.ratios), max(map(len, errors.ratios), default=0)
    pitch = max(min(_MAP_WIDTH // max(columns, 1), _MAP_HEIGHT // max(rows, 1), _LARGEST_SQUARE), 2)
    marks = []
    for row, ratios in enumerate(errors.ratios):
        for column, ratio in enumerate(ratios):
            side = (pitch - 1) * (1 if ratio > 1 else _SMALLEST_MARK + 0.35 * ratio)
            inset = (pitch - side) / 2
            x, y = column * pitch + inset, row * pitch + inset
            marks.append(Mark(round(x, 1), round(y, 1), round(side, 1), ratio))
    pooled = rows * columns < math.prod(errors.shape)
    return Heatmap(columns * pitch, rows * pitch, pitch, tuple(marks), pooled)
