"""Fixed tolerances, scored against the same float64 values as the derived allowance."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradoracle.cases import Observation
from gradoracle.verdict.judge import Verdict

TOLERANCES: Mapping[str, Mapping[str, tuple[float, float]]] = {
    "assert_close": {
        "float64": (1e-7, 1e-7),
        "float32": (1.3e-6, 1e-5),
        "bfloat16": (1.6e-2, 1e-5),
        "float16": (1e-3, 1e-5),
    },
    "1e-2": dict.fromkeys(("float64", "float32", "bfloat16", "float16"), (1e-2, 1e-2)),
}
"""rtol and atol for each dtype. The first are the defaults of `torch.testing.assert_close`."""

RULES = ("gradoracle", *TOLERANCES)


def rejecting(verdict: Verdict, observations: Sequence[Observation], dtype: str) -> set[str]:
    """The rules that reject a case. Tests of witnesses have no counterpart in a tolerance."""
    rules = {"gradoracle"} if verdict.mismatches else set()
    pairs = [
        (seen.outputs.get(name), target.value)
        for name, expectation in verdict.expected.items()
        for target, seen in zip(expectation.targets, observations, strict=True)
        if target
    ]
    if any(observed is None or observed.shape != right.shape for observed, right in pairs):
        return set(RULES)
    observed, right = (
        np.concatenate([np.zeros(0), *(np.asarray(pair[side], np.float64) for pair in pairs)], None)
        for side in (0, 1)
    )
    for rule, by_dtype in TOLERANCES.items():
        if not np.allclose(observed, right, *by_dtype[dtype], equal_nan=True):
            rules.add(rule)
    return rules
