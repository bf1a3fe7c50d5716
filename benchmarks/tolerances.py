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
    for name, expectation in verdict.expected.items():
        for target, seen in zip(expectation.targets, observations, strict=True):
            if target is None:
                continue
            observed = seen.outputs.get(name)
            if observed is None or observed.shape != target.value.shape:
                return set(RULES)
            values = observed.astype(np.float64)
            for rule, by_dtype in TOLERANCES.items():
                rtol, atol = by_dtype[dtype]
                if not np.allclose(values, target.value, rtol, atol, equal_nan=True):
                    rules.add(rule)
    return rules
