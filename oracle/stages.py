"""Judging stage by stage, so that one's rounding or fault stays out of the next one's verdict."""

from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.oracle.expected import Unjudged, Unspecified
from gradoracle.oracle.rounding import Rounding
from gradoracle.oracle.rounding.linalg import either_triangle


def witnessed(facts: Facts, name: str, own: Array) -> Array | None:
    """Rank 0's value of an output that is judged in its own right, if later stages can use it."""
    seen = facts.witnesses[0].get(name) if facts.witnesses else None
    usable = seen is not None and seen.shape == own.shape and np.isfinite(seen).all()
    return seen if usable else None


def stage(facts: Facts, name: str, own: Array, rounding: Rounding, role: str = "store") -> Array:
    """What the next stage starts from: the witness, or else the oracle's own value."""
    seen = witnessed(facts, name, own)
    if seen is None:
        return own
    lifted = rounding.lift(seen, role)
    return either_triangle(lifted) if name.startswith(("A/", "G/")) else lifted


def unless_singular(solved: Any) -> Array | Unspecified:
    """A wrong factor can leave nothing to solve with. It is reported in its own right."""
    finite = isinstance(solved, Unspecified) or np.isfinite(getattr(solved, "runs", solved)).all()
    return solved if finite else Unjudged()
