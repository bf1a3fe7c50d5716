"""What each rank of a mesh must hold after each part of a training step.

Each part starts from what the ranks observed at the one before, where they report it. So the
rounding of 16-bit passes stays out of the allowance of the norm, the clipping and the update.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.oracle.expected import (
    Expected,
    OnRanks,
    Outputs,
    PerRank,
    Unjudged,
    Unspecified,
    Within,
)
from gradoracle.oracle.mesh.passes import Passes
from gradoracle.oracle.model.step import clip_factor, global_norm
from gradoracle.oracle.model.training import Tensors
from gradoracle.oracle.rounding import (
    Rounding,
    chained,
    exact,
    is_exact,
    is_power_of_two,
    stored,
    total,
    unrounded,
)

# A saturated softmax can leave a gradient whose powers underflow float32: a matter of range.
_LEAST_POWER = 2.0**-100


def expect_mesh_steps(case: MeshStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    outputs: dict[str, Expected] = {
        name: Unjudged() for index in range(case.steps) for name in _names(case, index)
    }
    for step in steps_of(case, rounding, facts):
        if not step.passes.is_in_range():
            break
        outputs |= step.outputs()
    return outputs


def steps_of(case: MeshStepsCase, rounding: Rounding, facts: Facts) -> Iterator["Step"]:
    """For as long as the ranks agree on the weights that a step starts from."""
    weights = case.trained
    for index in range(case.steps):
        yield (step := Step(case, rounding, facts, index, weights))
        if (updates := step.observed("update")) is None:
            return
        weights = {name: weights[name] - updates[name] for name in weights}


def _names(case: MeshStepsCase, index: int) -> list[str]:
    def each(quantity: str) -> list[str]:
        return [f"{quantity}/step{index}/{name}" for name in case.trained]

    clipping = [f"norm/step{index}"] * (case.clip == "norm") + each("clipped") * (
        case.clip != "none"
    )
    skipped = [f"skipped/step{index}"] * (case.overflow is not None)
    return [f"loss/step{index}", *each("gradient"), *clipping, *skipped, *each("update")]


@dataclass(frozen=True)
class Step:
    """Models of faults call its parts with other values."""

    case: MeshStepsCase
    rounding: Rounding
    facts: Facts
    index: int
    weights: Tensors

    @cached_property
    def passes(self) -> Passes:
        return Passes(self.case, self.index, self.weights, self.rounding, self.facts)

    @cached_property
    def gradients(self) -> Tensors:
        return {name: self.passes.gradient(name) for name in self.case.trained}

    @property
    def is_skipped(self) -> bool:
        return self.case.overflow is not None and self.case.overflow.step == self.index

    def outputs(self) -> dict[str, Expected]:
        case, at = self.case, f"step{self.index}"
        is_open = self.passes.router.is_open
        outputs: dict[str, Expected] = {} if is_open else {f"loss/{at}": self._loss()}
        if self.is_skipped:
            still = {name: Within(np.zeros(each.shape)) for name, each in self.weights.items()}
            outputs = dict.fromkeys(_names(case, self.index), Unspecified()) | outputs
            return outputs | {f"skipped/{at}": Within(True)} | self.held("update", still)
        if case.overflow:
            outputs[f"skipped/{at}"] = Within(False)
        if not is_open:
            proved = self._is_exact()
            right = {n: Within(exact(g)) if proved else g for n, g in self.gradients.items()}
            outputs |= self.held("gradient", right)
        if not is_open or self.observed("gradient"):
            outputs |= self.from_gradients()
        return outputs

    def from_gradients(
        self,
        gradients: Tensors | None = None,
        norm_of: Callable[[Tensors], Array] | None = None,
    ) -> dict[str, Expected]:
        """The norm, the clipped gradients and the update. Observed gradients come first."""
        case = self.case
        clipped = self.staged("gradient", lambda: gradients or self.gradients)
        outputs: dict[str, Expected] = {}
        if clipped is None:
            return outputs
        if case.clip == "norm":
            outputs[f"norm/step{self.index}"] = norm = (norm_of or self.norm)(clipped)
            if case.norm_type < np.inf and 0 < exact(norm) < _LEAST_POWER ** (1 / case.norm_type):
                outputs[f"norm/step{self.index}"] = Unjudged()
            factor = self.factor(norm)
            clipped = {n: self._from_parts(n, g * factor, factor) for n, g in clipped.items()}
            return outputs | self.from_clipped(clipped, factor)
        if case.clip == "value":
            clipped = {n: np.clip(each, -case.limit, case.limit) for n, each in clipped.items()}
        return outputs | self.from_clipped(clipped)

    def from_clipped(self, clipped: Tensors, factor: Array | float = 1.0) -> dict[str, Expected]:
        if self.case.clip == "none":
            return self._updates(clipped, factor)
        applied = self.staged("clipped", lambda: clipped)
        return self.held("clipped", clipped) | (self._updates(applied, factor) if applied else {})

    def norm(self, gradients: Tensors) -> Array:
        """Each rank may store the p-th power of its part, and the ranks add those up."""
        norm = global_norm(list(gradients.values()), self.case.norm_type)
        return chained(norm, exact(norm), self.case.world_size + 1, "own")

    def factor(self, norm: Array) -> Array:
        return clip_factor(norm, self.case.limit, self.facts.number("epsilon"))

    def held(self, quantity: str, values: Mapping[str, Array | Within]) -> dict[str, Expected]:
        return {
            f"{quantity}/step{self.index}/{name}": OnRanks(self.case.holders[name], each)
            for name, each in values.items()
        }

    def staged(self, quantity: str, computed: Callable[[], Tensors]) -> Tensors | None:
        """What the next part starts from. None if the ranks disagree, which is a failure itself."""
        if seen := self.observed(quantity):
            return {name: self.rounding.lift(values, "master") for name, values in seen.items()}
        prefix = f"{quantity}/step{self.index}/"
        reported = any(name.startswith(prefix) for each in self.facts.witnesses for name in each)
        return None if reported else computed()

    def observed(self, quantity: str) -> Tensors | None:
        """None unless all holders of each parameter report the same finite values."""
        witnesses, found = self.facts.witnesses, {}
        if not any(witnesses):
            return None
        reported = False
        for name, weight in self.weights.items():
            output = f"{quantity}/step{self.index}/{name}"
            held = [witnesses[rank].get(output) for rank in self.case.holders[name]]
            reported |= any(each is not None for each in held)
            # Autograd says None for a gradient that nothing contributed to.
            first, *others = (np.zeros(weight.shape) if each is None else each for each in held)
            agree = all(np.array_equal(first, other) for other in others)
            if not (agree and first.shape == weight.shape and np.isfinite(first).all()):
                return None
            found[name] = first
        return found if reported else None

    def _from_parts(self, name: str, gradient: Array, factor: Array | float) -> Array:
        """A gradient that was seen as one sum of the ranks' parts, as another sum may give it."""
        witnesses = self.facts.witnesses if "parts-clipped" in self.facts.orders else ()
        sizes = witnesses[0].get(f"part_sizes/step{self.index}/{name}") if witnesses else None
        if sizes is None or sizes.shape != gradient.shape or not np.isfinite(sizes).all():
            return gradient
        terms = 2 * self.case.mesh.tensor  # They are added up before the scaling, and after it.
        return chained(gradient, sizes * exact(factor), terms, "partial")

    def _updates(self, gradients: Tensors, factor: Array | float) -> dict[str, Expected]:
        updates = {}
        for name, gradient in gradients.items():
            before = start = self.rounding.lift(self.weights[name], "master")
            if self.index and "hidden-master-weights" in self.facts.orders:
                start = stored(before)
            after = start - self._from_parts(name, gradient, factor) * self.case.rate_of(name)
            with unrounded():
                updates[name] = before - after
        return self.held("update", updates)

    def _loss(self) -> Expected:
        case, losses = self.case, self.passes.losses
        if self.facts.conventions["reported_loss"] == "objective":
            return stored(total(losses, None) / (case.mesh.replicas * case.passes_averaged))
        return PerRank(
            [
                stored(total(losses[case.mesh.replica_of(rank)][..., case.tokens_of(rank)], (1, 2)))
                if case.stages - 1 in case.stages_of(rank)
                else Unspecified()
                for rank in range(case.world_size)
            ]
        )

    def _is_exact(self) -> bool:
        case = self.case

        def gradients(rounding: Rounding) -> object:
            return Step(case, rounding, self.facts, self.index, self.weights).gradients

        divisors = np.append(case.divisors[self.index], case.passes_averaged)
        plain = case.linear_loss and "experts" not in case.traits and is_power_of_two(divisors)
        return plain and is_exact(gradients, self.rounding, any_grouping=True)
