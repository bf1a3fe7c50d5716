"""A sketch in real arithmetic of the case's dtype, written apart from the oracle.

It works example by example, in either order of the steps, and can be given one fault.
"""

import hashlib

import numpy as np
from in_process import cases_of, variant_for

from gradoracle.cases import FORMATS, Observation, Only
from gradoracle.conformance.properties import all_properties

LINEAR_ONLY = {"layer": Only(("linear",), "the sketcher forms no patches")}


def draw_matrix(key, size, width, distribution):
    random = np.random.default_rng(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]))
    if distribution == "normal":
        return random.standard_normal((size, width)) / size**0.5
    return random.choice([-1.0, 1.0], (size, width)) / size**0.5


class Sketcher:
    def __init__(self, case, fault=None, project_first=False):
        self.case, self.fault, self.project_first = case, fault, project_first
        self.keep = FORMATS[case.dtype].round
        self.matrices = {}

    def observe(self):
        case, outputs = self.case, {}
        rows = [self.sketch(n, s) for n, s in self.units()]
        last = sum(n == case.examples - 1 for n, _ in self.units())
        saved = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        for name, values in saved.items():
            outputs[f"sketch/{name}"] = values
            outputs[f"alone/{name}"] = values[-last:]
            if self.fault == "mean over batch":
                outputs[f"sketch/{name}"] = values / case.examples
            if case.reload:
                moved = np.nextafter(values, np.inf) if self.fault == "lossy save" else values
                outputs[f"reloaded/{name}"] = moved
        for index, part in enumerate(case.layers):
            inputs, upstream = part.layer.inputs, part.layer.upstream
            outputs[f"batch/l{index}/weight"] = self.keep(
                np.einsum("nso,nsi->oi", upstream, inputs)
            )
            if part.layer.bias:
                outputs[f"batch/l{index}/bias"] = self.keep(upstream.sum((0, 1)))
        return Observation(outputs, self.matrices | {f"saved/{n}": v for n, v in saved.items()})

    def units(self):
        mask = self.case.token_mask
        if mask is None:
            return [(n, slice(None)) for n in range(self.case.examples)]
        return [(n, slice(s, s + 1)) for n, s in np.argwhere(mask)]

    def sketch(self, example, positions):
        results = {}
        for index, part in enumerate(self.case.layers):
            a, g = part.layer.inputs[example, positions], part.layer.upstream[example, positions]
            if self.fault == "last position lost" and len(a) > 1:
                a, g = a[:-1], g[:-1]
            size = g.shape[1] // (part.heads or 1)
            for head in range(part.heads or 1):
                rows = slice(head * size, (head + 1) * size)
                if self.fault == "heads interleaved":
                    rows = slice(head, None, part.heads or 1)
                name = f"l{index}.h{head}" if part.heads else f"l{index}"
                results[name] = self.block(name, part, a, g[:, rows], rows)
        if self.case.projection and self.case.projection.sides == "flat":
            total = 0
            for values in results.values():
                total = self.keep(total + values)
            return {"all": total}
        return results

    def block(self, name, part, a, g, rows):
        keep, moments = self.keep, part.moments
        bias = None
        if self.case.include_bias and part.layer.bias:
            bias = keep(keep(g / self.bias_divisor(moments, rows)).sum(0))
        if moments and moments.kind == "adafactor":
            row, col = moments.row + 1e-30, moments.col + 1e-30
            mean = row.sum() if self.fault == "sum of rows" else row.mean()
            mean = row[rows].mean() if self.fault == "mean of head" else mean
            g, a = keep(g * keep(np.sqrt(mean / row[rows]))), keep(a * keep(col**-0.5))
        width = a.shape[1] + (bias is not None)
        left, right, flat = (
            self.matrix(side, name, g.shape[1], width) for side in ("left", "right", "flat")
        )
        adam = moments and moments.kind == "adam"
        if self.project_first and left is not None and right is not None and not adam:
            result = keep(keep(g @ left.T).T @ keep(a @ right[:, : a.shape[1]].T))
            if bias is not None:
                result = keep(result + np.outer(keep(left @ bias), right[:, -1]))
            return result
        result = keep(g.T @ a)
        if adam:
            full = moments.weight
            full = (
                full.T if self.fault == "moments transposed" and len(set(full.shape)) == 1 else full
            )
            inside = self.fault == "epsilon inside"
            result = keep(result / (np.sqrt(full + 1e-8) if inside else np.sqrt(full) + 1e-8)[rows])
        if bias is not None:
            columns = [bias, result] if self.fault == "bias first" else [result, bias]
            result = np.column_stack(columns)
        if flat is not None:
            return keep(flat @ result.ravel("F" if self.fault == "column-major" else "C"))
        result = result if left is None else keep(left @ result)
        result = result if right is None else keep(result @ right.T)
        return keep(
            result * (1 + 64 * FORMATS[self.case.dtype].roundoff * (self.fault == "scaled"))
        )

    def bias_divisor(self, moments, rows):
        if not moments or self.fault == "bias not normalized":
            return 1.0
        bias = moments.bias[rows]
        return np.sqrt(bias) + 1e-8 if moments.kind == "adam" else np.sqrt(bias + 1e-30)

    def matrix(self, side, name, outputs, inputs):
        projection = self.case.projection
        width = projection and projection.widths(outputs, inputs).get(side)
        if not width:
            return None
        key = f"{side}/{name}"
        drawn = draw_matrix(
            f"{key}/{projection.seed}", projection.size, width, projection.distribution
        )
        return self.matrices.setdefault(key, self.keep(drawn))


def sketch_verdicts(property_id, dtype, count, **how):
    limits = LINEAR_ONLY if property_id.startswith("projection") else {}
    judge = all_properties()[property_id].judge(variant_for(property_id), dtype)
    for case in cached_cases(property_id, dtype, count, limits):
        yield judge(case, [Sketcher(case, **how).observe()])


_CASES = {}


def cached_cases(property_id, dtype, count, limits=None):
    key = property_id, dtype, count
    if key not in _CASES:
        _CASES[key] = cases_of(property_id, count, dtype, limits=limits or {})
    return _CASES[key]


def shows(signature, verdicts):
    return any(signature in m.signatures for verdict in verdicts for m in verdict.mismatches)
