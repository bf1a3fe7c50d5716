"""Which experts each token goes to. Near a tie that is the library's choice."""

import numpy as np

from gradoracle.cases import FORMATS, Array, Facts
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.oracle.model.units import top_choices
from gradoracle.oracle.rounding import SPREADS_PER_ELEMENT, Rounded, exact, spread


class Router:
    """Follows a witness where rounding allows its choice, and the exact logits elsewhere."""

    def __init__(self, case: MeshStepsCase, step: int, facts: Facts) -> None:
        self._case, self._step, self._facts = case, step, facts
        self.choices: list[Array] = []
        self.is_open = False
        """Whether a token is near a tie, and no witness says where it went."""

    def __call__(self, block: int, logits: Array, k: int) -> Array:
        values, best = exact(logits), top_choices(logits, k)
        reach = SPREADS_PER_ELEMENT * spread(logits) if isinstance(logits, Rounded) else 0.0
        # A library may choose among probabilities that it has rounded, each by this share.
        reach = reach + FORMATS[self._case.dtype].roundoff * isinstance(logits, Rounded)

        def lead(chosen: Array, reach: Array | float) -> Array:
            """Of the last chosen expert over the next, if each logit moves in its favour."""
            lowest = np.where(chosen > 0, values + reach, np.inf).min(-1)
            return np.asarray(lowest - np.where(chosen > 0, -np.inf, values - reach).max(-1))

        seen = self._witness(block, values.shape)
        told = seen.sum(-1) == k
        # An impossible choice is not followed, so that it shows in the gradient.
        chosen = np.where((told & (lead(seen, reach) >= 0))[..., None], seen, best)
        self.is_open |= bool((~told & (lead(best, -reach) <= 0)).any())
        self.choices.append(chosen)
        return chosen

    def _witness(self, block: int, shape: tuple[int, ...]) -> Array:
        name, seen = f"routing/step{self._step}/block{block}", np.zeros(shape)
        for rank, witnesses in enumerate(self._facts.witnesses):
            if name in witnesses and witnesses[name].shape == shape[1:]:
                seen[self._case.mesh.replica_of(rank)] += witnesses[name] != 0
        return np.minimum(seen, 1)
