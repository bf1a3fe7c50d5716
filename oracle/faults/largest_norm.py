"""An ∞-norm that is reduced in a buffer which is never cleared."""

from functools import partial

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.oracle.clipping.expect import expect_clipped_steps
from gradoracle.oracle.expected import Expected, Outputs
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.mesh.steps import steps_of
from gradoracle.oracle.model.step import global_norm
from gradoracle.oracle.model.training import Tensors
from gradoracle.oracle.rounding import Rounding

_NEVER_FALLS = Fault("largest norm so far", "the largest ∞-norm of this and all earlier steps").on(
    "inf-norm"
)
# What a step with an overflow leaves in the buffer. A maximum over ranks may keep or lose a NaN.
_AFTER_OVERFLOW = (np.inf, np.nan, 0.0)


def _in_steps(case: ClippedStepsCase, rounding: Rounding, facts: Facts, *, left: float) -> Outputs:
    if left != 0 and not any(map(case.overflows, case.windows)):
        return {}
    norms: list[Array] = []

    def measured(step: int, averaged: Array, edited: Array) -> tuple[Array, Array, Array]:
        norm = global_norm([edited], np.inf)
        if any(map(case.overflows, case.windows[:step])):
            norm = np.maximum(norm, left)
        norms.append(np.maximum(norm, norms[-1]) if norms else norm)
        return edited, norms[-1], norms[-1]

    return expect_clipped_steps(case, rounding, facts, measured)


def _on_a_mesh(case: MeshStepsCase, rounding: Rounding, facts: Facts, *, left: float) -> Outputs:
    outputs: dict[str, Expected] = {}
    largest: Array | float = 0.0
    for step in steps_of(case, rounding, facts):

        def norm_of(gradients: Tensors) -> Array:
            nonlocal largest
            largest = np.maximum(global_norm(list(gradients.values()), np.inf), largest)
            return largest

        if step.is_skipped:
            largest = np.maximum(largest, left)
        else:
            outputs |= step.from_gradients(norm_of=norm_of)
    return outputs


LARGEST_NORM_SUSPECTS = tuple(_NEVER_FALLS(partial(_in_steps, left=n)) for n in _AFTER_OVERFLOW)
LARGEST_MESH_NORM_SUSPECTS = tuple(
    _NEVER_FALLS(partial(_on_a_mesh, left=n)) for n in _AFTER_OVERFLOW
)
