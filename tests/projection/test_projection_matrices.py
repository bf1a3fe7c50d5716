"""The tests of projection matrices: their bounds hold, and they have power."""

import math

import mpmath
import numpy as np
import pytest
from in_process import variant_for
from projection.sketcher import cached_cases, draw_matrix, shows

from gradoracle.cases import FORMATS, Observation
from gradoracle.conformance.properties import all_properties
from gradoracle.names import DTYPES
from gradoracle.oracle.projection_matrices import FALSE_ALARM_PER_CASE, Bounds

PROPERTY = "projection/matrices"


def draw(case, name, fault=None):
    side, layer, number = name.split("/")
    projection = case.projections[int(number[1:])]
    size, width = case.shapes[name]
    seed = projection.seed
    key = {
        "side ignored": (layer, seed),
        "layer ignored": (side, seed),
        "seed ignored": (side, layer),
        "seed cut to 32 bits": (side, layer, seed and seed % 2**32),
    }.get(fault, (side, layer, seed))
    matrix = draw_matrix(str(key), size, width, projection.distribution)
    normal = projection.distribution == "normal"
    match fault:
        case "unit rows":
            matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
        case "normal 5% too large" if normal:
            matrix *= 1.05
        case "signs 0.01% too large" if not normal:
            matrix *= 1.0001
        case "all positive":
            matrix = np.abs(matrix)
        case "signs for normal":
            matrix = np.sign(matrix) / size**0.5
        case "one column repeated" if width > 40:
            matrix[:, 37] = matrix[:, 2]
        case "blocks repeated" if width > 2**16:
            matrix[:, 2**16 :] = matrix[:, : width - 2**16]
    return FORMATS[case.dtype].round(matrix)


def judged(dtype, fault=None):
    variant = variant_for(PROPERTY)
    judge = all_properties()[PROPERTY].judge(variant, dtype)
    for case in cached_cases(PROPERTY, dtype, 30 if dtype == "float32" else 8):
        matrices = {name: draw(case, name, fault) for name in case.shapes}
        sign = -1 if fault == "not repeatable" else 1
        again = {f"repeated/{name}": (sign * m).astype(dtype) for name, m in matrices.items()}
        yield judge(case, [Observation(again, matrices)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_correct_matrices_pass(dtype):
    assert [(v.mismatches, v.weak) for v in judged(dtype) if v.mismatches or v.weak] == []


@pytest.mark.parametrize(
    ("fault", "signature"),
    [
        ("unit rows", "scale: bad witness"),
        ("normal 5% too large", "scale: bad witness"),
        ("signs 0.01% too large", "scale: bad witness"),
        ("all positive", "entries: bad witness"),
        ("signs for normal", "entries: bad witness"),
        ("one column repeated", "entries: bad witness"),
        ("blocks repeated", "entries: bad witness"),
        ("side ignored", "independence: bad witness"),
        ("layer ignored", "independence: bad witness"),
        ("seed ignored", "independence: bad witness"),
        ("seed cut to 32 bits", "independence: bad witness"),
        ("not repeatable", "repeated: wrong values"),
    ],
)
def test_faulty_matrices_are_caught(fault, signature):
    assert shows(signature, judged("float32", fault))


@pytest.mark.parametrize("m", [1, 7, 256, 4096])
def test_the_bounds_hold_against_exact_tails(m):
    t = math.log(2 / FALSE_ALARM_PER_CASE)
    normal, signs = Bounds(True, t, 0.0), Bounds(False, t, 0.0)
    low, high = normal.mean_square(m)
    with mpmath.workdps(50):
        tails = [
            mpmath.gammainc(m / 2, 0, low * m / 2, regularized=True),
            mpmath.gammainc(m / 2, high * m / 2, mpmath.inf, regularized=True),
            mpmath.ncdf(-normal.mean(m) * math.sqrt(m)),
            sum(math.comb(m, k) for k in range(m + 1) if 2 * k / m - 1 > signs.mean_product(m))
            / mpmath.mpf(2) ** m,
        ]
        # Chernoff's bound at its best λ, from the exact moments of a product of two normals.
        x = mpmath.mpf(normal.mean_product(m))
        best = (mpmath.sqrt(1 + 4 * x**2) - 1) / (2 * x)
        tails.append((mpmath.exp(-best * x) / mpmath.sqrt(1 - best**2)) ** m)
    assert max(tails) <= FALSE_ALARM_PER_CASE / 2
