"""What low-rank projectors and their optimizers must give.

A singular vector has no fixed sign, so the basis is a witness. So is the projected gradient, which
is judged first: its elements may be nothing but rounding errors, which an optimizer then magnifies.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.low_rank import (
    LowRankAdafactorCase,
    LowRankAdamCase,
    LowRankCase,
    LowRankStepsCase,
    Projection,
)
from gradoracle.oracle.expected import BadWitness, Outputs, witness
from gradoracle.oracle.normalization.expect import Rule, Rules, adafactor_rules, expect_updates
from gradoracle.oracle.normalization.optimizers import State
from gradoracle.oracle.projection.low_rank import (
    Basis,
    from_low_rank,
    low_rank_adam_step,
    to_low_rank,
)
from gradoracle.oracle.rounding import Rounding, exact
from gradoracle.oracle.rounding.subspaces import flaw_of_leading_vectors
from gradoracle.oracle.stages import stage


class _Projector:
    """Follows one parameter's basis from step to step."""

    def __init__(self, projection: Projection, rounding: Rounding, facts: Facts, role: str) -> None:
        self._projection = projection
        self._rounding = rounding
        self._facts = facts
        self._role = role
        self._basis: Basis = {}

    def project(self, gradient: Array, number: int, where: str) -> tuple[Array, Array]:
        """R as it should be, and as the library has it."""
        due = not self._basis or number % self._projection.interval == 0
        sides = self._projection.sides(gradient.shape)
        self._basis = {side: self._vectors(side, gradient, due, where) for side in sides}
        own = to_low_rank(gradient, self._basis)
        return own, stage(self._facts, f"projected/{where}", own, self._rounding, self._role)

    def restore(self, projected: Array) -> Array:
        return from_low_rank(projected, self._basis, self._projection.scale)

    def _vectors(self, side: str, gradient: Array, due: bool, where: str) -> Array:
        name, matrix = f"basis/{side}/{where}", gradient if side == "left" else gradient.T
        shape = (len(matrix), min(self._projection.rank, *matrix.shape))
        vectors = self._rounding.lift(witness(self._facts, name, shape, "basis"), self._role)
        if due and (flaw := flaw_of_leading_vectors(vectors, matrix)):
            raise BadWitness("basis", f"{name} {flaw}")
        if not (due or np.array_equal(exact(vectors), exact(self._basis[side]))):
            raise BadWitness("basis", f"{name} changed in a step in which no refresh was due")
        return vectors


def expect_low_rank(case: LowRankCase, rounding: Rounding, facts: Facts) -> Outputs:
    projector = _Projector(case.projection, rounding, facts, "store")
    outputs: dict[str, Array] = {}
    for step, gradient in enumerate(rounding.lift(case.gradients)):
        own, held = projector.project(gradient, case.first_step + step, f"step{step}")
        outputs |= {f"projected/step{step}": own, f"restored/step{step}": projector.restore(held)}
    return outputs


def expect_low_rank_adam(case: LowRankAdamCase, rounding: Rounding, facts: Facts) -> Outputs:
    rule = partial(
        low_rank_adam_step,
        bias_correction=case.bias_correction,
        epsilon_place=str(facts.conventions["epsilon_place"]),
        decay_place=str(facts.conventions["decay_place"]),
    )
    return _expect_steps(case, rounding, facts, lambda step, index: rule)


def expect_low_rank_adafactor(
    case: LowRankAdafactorCase,
    rounding: Rounding,
    facts: Facts,
    resumed: Callable[[State], State] = lambda state: state,
) -> Outputs:
    """`resumed` models a fault."""
    rules = adafactor_rules(case, rounding, facts)
    return _expect_steps(case, rounding, facts, rules, resumed=resumed)


def _expect_steps(
    case: LowRankStepsCase, rounding: Rounding, facts: Facts, rules: Rules, **fault: Any
) -> Outputs:
    projectors = {
        index: _Projector(projection, rounding, facts, parameter.dtype or "state")
        for index, parameter in enumerate(case.parameters)
        if (projection := case.projection_of(parameter))
    }

    def rule_at(step: int, index: int) -> Rule:
        def projecting(state: State, gradient: Array, taken: int, group: Any) -> State:
            own, held = projectors[index].project(gradient, taken - 1, f"step{step}/p{index}")
            after = rules(step, index)(state, held, taken, group, restore=projectors[index].restore)
            return {"projected": own} | after

        return projecting if index in projectors else rules(step, index)

    return expect_updates(case, rounding, facts, rule_at, **fault)
