"""Sketches of linear layers, example by example. The other split projects before it multiplies."""

from typing import Any

import numpy as np

from benchmarks.implementations.projection import random_matrix
from benchmarks.machine import Machine, on_every_rank
from gradoracle.cases import Array, Observation
from gradoracle.cases.normalization_moments import FactoredMoments, FullMoments
from gradoracle.cases.projection_sketches import SketchCase, Sketched


def sketches(case: SketchCase, machine: Machine) -> list[Observation]:
    sketcher = _Sketcher(case, machine)
    units = [(n, slice(None)) for n in range(case.examples)]
    if case.token_mask is not None:
        units = [(n, slice(s, s + 1)) for n, s in np.argwhere(case.token_mask)]
    rows = [sketcher.sketch(*unit) for unit in units]
    last = sum(n == case.examples - 1 for n, _ in units)
    saved = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    outputs: dict[str, Any] = {}
    for name, values in saved.items():
        divisor = case.examples if machine.has("divided by the batch size") else 1
        outputs |= {f"sketch/{name}": values / divisor, f"alone/{name}": values[-last:]}
        if case.reload:
            lossy = machine.has("saving loses the last bit")
            outputs[f"reloaded/{name}"] = np.nextafter(values, np.inf) if lossy else values
    for index, part in enumerate(case.layers):
        a, g = (x.reshape(-1, x.shape[-1]) for x in (part.layer.inputs, part.layer.upstream))
        outputs[f"batch/l{index}/weight"] = machine.store(machine.matmul(g.T, a))
        if part.layer.bias:
            outputs[f"batch/l{index}/bias"] = machine.store(machine.sum(g, 0))
    witnesses = sketcher.matrices | {f"saved/{name}": values for name, values in saved.items()}
    return on_every_rank(outputs, witnesses=witnesses)


class _Sketcher:
    def __init__(self, case: SketchCase, machine: Machine) -> None:
        self.case, self.machine = case, machine
        self.matrices: dict[str, Array] = {}

    def sketch(self, example: int, positions: slice) -> dict[str, Array]:
        machine, results = self.machine, {}
        for index, part in enumerate(self.case.layers):
            a, g = part.layer.inputs[example, positions], part.layer.upstream[example, positions]
            if machine.has("the last position is lost") and len(a) > 1:
                a, g = a[:-1], g[:-1]
            heads = part.heads or 1
            size = g.shape[1] // heads
            for head in range(heads):
                rows = slice(head * size, (head + 1) * size)
                if machine.has("heads are interleaved"):
                    rows = slice(head, None, heads)
                name = f"l{index}.h{head}" if part.heads else f"l{index}"
                results[name] = self._block(name, part, a, g[:, rows], rows)
        if self.case.projection and self.case.projection.sides == "flat":
            most = 3 if machine.has("a flat sketch keeps three blocks") else None
            return {"all": machine.combine(list(results.values())[:most])}
        return results

    def _block(self, name: str, part: Sketched, a: Array, g: Array, rows: slice) -> Array:
        machine, moments = self.machine, part.moments
        keep = machine.temporary

        def product(left: Array, right: Array) -> Array:
            return keep(machine.matmul(left, right))

        bias = None
        if self.case.include_bias and part.layer.bias:
            bias = keep(machine.sum(keep(machine.divide(g, self._bias_divisor(part, rows))), 0))
            if machine.has("a token's bias is averaged over the sequence") and len(g) == 1:
                bias = bias / part.layer.inputs.shape[1]
        if isinstance(moments, FactoredMoments):
            row, col = moments.row + 1e-30, moments.col + 1e-30
            mean = row.sum() if machine.has("rows are summed, not averaged") else row.mean()
            if machine.has("each head has its own mean of rows"):
                mean = row[rows].mean()
            g, a = keep(g * keep(np.sqrt(mean / row[rows]))), keep(a * keep(col**-0.5))
        width = a.shape[1] + (bias is not None)
        left, right, flat = (
            self._matrix(side, name, g.shape[1], width) for side in ("left", "right", "flat")
        )
        square = left is not None and right is not None and left.shape == right.shape
        if machine.has("equal sides swap their matrices") and square:
            left, right = right, left
        early = machine.style.other_split and not isinstance(moments, FullMoments)
        if early and left is not None and right is not None:
            result = product(product(g, left.T).T, product(a, right[:, : a.shape[1]].T))
            if bias is not None:
                result = result + product(left, bias[:, None]) * right[:, -1]
            return machine.store(result)
        result = product(g.T, a)
        if isinstance(moments, FullMoments):
            result = keep(machine.divide(result, self._adam_divisor(moments)[rows]))
        if bias is not None:
            first = machine.has("the bias is the first column")
            result = np.column_stack([bias, result] if first else [result, bias])
        if flat is not None:
            by_column = machine.has("a flat gradient is read by columns")
            return machine.store(product(flat, (result.T if by_column else result).reshape(-1, 1)))[
                :, 0
            ]
        result = result if left is None else product(left, result)
        result = result if right is None else product(result, right.T)
        return machine.store(result * machine.drift("a sketch is 64 roundoffs high", 64))

    def _adam_divisor(self, moments: FullMoments) -> Array:
        full = moments.weight
        if self.machine.has("square moments are transposed") and len(set(full.shape)) == 1:
            full = full.T
        inside = self.machine.has("epsilon is inside the root")
        return np.asarray(np.sqrt(full + 1e-8) if inside else np.sqrt(full) + 1e-8)

    def _bias_divisor(self, part: Sketched, rows: slice) -> Array:
        moments = part.moments
        if not moments or moments.bias is None or self.machine.has("the bias is not normalized"):
            return np.ones(1)
        bias = moments.bias[rows]
        if self.machine.has("every head gets the first one's bias moments"):
            bias = moments.bias[: len(bias)]
        return np.asarray(np.sqrt(bias) + 1e-8 if moments.kind == "adam" else np.sqrt(bias + 1e-30))

    def _matrix(self, side: str, name: str, outputs: int, inputs: int) -> Array | None:
        projection, key = self.case.projection, f"{side}/{name}"
        if not projection or not (width := projection.widths(outputs, inputs).get(side)):
            return None
        if key not in self.matrices:
            shape, normal = (projection.size, width), projection.distribution == "normal"
            drawn = random_matrix(self.machine, (key, projection.seed), shape, normal)
            self.matrices[key] = self.machine.store(drawn)
        return self.matrices[key]
