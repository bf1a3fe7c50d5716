"""Models of faults. Each predicts what a faulty implementation gives, and so names a failure.

A fault that several families can have is named here, once. Names are parts of signatures, which
stored files hold: a name that changes goes into `cases.former_names`.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import combinations, product
from typing import Any

from gradoracle.cases import Case, Facts
from gradoracle.oracle.expected import Oracle, Outputs, Suspect
from gradoracle.oracle.rounding import Rounding


@dataclass(frozen=True)
class Fault:
    name: str
    looks_like: str
    traits: frozenset[str] = frozenset()
    """Those that a case needs for the fault to act. `a|b` means either."""

    def on(self, trait: str) -> "Fault":
        return replace(self, traits=self.traits | {trait})

    def __call__(self, predict: Oracle) -> Suspect:
        """The fault as one operation shows it. Use it as a decorator."""

        def where_it_acts(case: Case, rounding: Rounding, facts: Facts) -> Outputs:
            acts = all(case.traits & {*either.split("|")} for either in self.traits)
            return predict(case, rounding, facts) if acts else {}

        return Suspect(self.name, self.looks_like, where_it_acts)

    def __and__(self, other: "Fault") -> "Fault":
        traits = self.traits | other.traits
        if other.name == self.name:
            return replace(self, traits=traits)
        words = f"{self.looks_like}; and {other.looks_like}"
        return Fault(f"{self.name} and {other.name}", words, traits)


_Model = Callable[[Any, Rounding, Facts, Collection[Fault]], Outputs]


def alone_and_together(model: _Model, *faults: Fault) -> tuple[Suspect, ...]:
    """One suspect for each set of the faults, which the model gets as `faults`."""
    sets = (each for size in range(len(faults)) for each in combinations(faults, size + 1))
    return _together(model, sets)


def at_most_one_of_each(model: _Model, *rivals: Sequence[Fault]) -> tuple[Suspect, ...]:
    """The same, where the faults within each of `rivals` cannot meet."""
    sets = (tuple(filter(None, each)) for each in product(*((None, *own) for own in rivals)))
    return _together(model, sorted(filter(None, sets), key=len))


def _together(model: _Model, sets: Iterable[tuple[Fault, ...]]) -> tuple[Suspect, ...]:
    return tuple(reduce(operator.and_, each)(partial(model, faults=each)) for each in sets)  # type: ignore[call-arg]


UNREDUCED = Fault("unreduced", "a rank's own gradient: it was never reduced across ranks")
SCALE_NOT_APPLIED = Fault(
    "scale not applied", "divided by the loss scale without having been multiplied by it"
)
CLIPPED_WHILE_SCALED = Fault(
    "clipped while scaled", "the gradient was clipped before the loss scale was taken out"
)
NORM_NOT_UNSCALED = Fault("norm not unscaled", "a norm that still has the loss scale")
UPSTREAM_IGNORED = Fault(
    "upstream ignored", "the gradient of the bare loss: its upstream gradient was never applied"
)
NARROW_SUM = Fault("narrow sum", "added up in the model's 16-bit format, not in a wider one")
MEAN_OF_MEANS = Fault(
    "mean of means", "a mean of microbatch means or of tile means, not a mean over tokens"
)
UNSHIFTED_COUNT = Fault(
    "unshifted count",
    "divided by a count that includes each sequence's first label, which is never a target",
)
PADDING_IGNORED = Fault(
    "padding option ignored", "the result for the same layer without its padding mode or index"
)
