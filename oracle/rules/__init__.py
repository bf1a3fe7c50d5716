"""What a case of a user's rule expects: the formula's value, under the rounding of its own steps.

Each NumPy operation may round once in the cell's dtype, and each sum accumulates in at least
float32. That covers eager code and fused kernels alike.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gradoracle.cases.rules import Rule, RuleCase, named_outputs
from gradoracle.errors import BadInput
from gradoracle.oracle.expected import Expected, Unjudged, Within, within_noise
from gradoracle.oracle.rounding import exact, spread, stored
from gradoracle.oracle.rounding.array import UnknownFunction
from gradoracle.oracle.rules import arranging as arranging
from gradoracle.oracle.rules import choices as choices
from gradoracle.oracle.rules import composites as composites
from gradoracle.oracle.rules.traced import Tape, Traced, Undecidable, gradients


def expect_rule(rule: Rule, case: RuleCase) -> dict[str, Expected]:
    with _blaming_the_reference(case):
        plain = named_outputs(rule.reference(**_arguments(case)))
        try:
            expected = traced_outputs(rule, case, Tape(case.dtype, int(case.digest[:16], 16)))
        except Undecidable:
            names = [*plain, *(f"grad/{name}" for name in case.differentiated)]
            return dict.fromkeys(names, Unjudged())
    for name, value in plain.items():
        if isinstance(own := expected[name], Within) and not _agrees(value, own):
            raise BadInput(
                f"the reference gives another {name} on each call, or writes through a view of an "
                f"array, on {case.describe()}. Assign to whole arrays or to their indices"
            )
    return expected


def traced_outputs(rule: Rule, case: RuleCase, tape: Tape) -> dict[str, Expected]:
    inputs = {one.name: tape.input(one.values) for one in case.inputs if one.values is not None}
    leaves = {name: inputs[name].node for name in case.differentiated}
    returned = named_outputs(rule.reference(**_arguments(case) | inputs))
    results = dict(returned)
    if leaves:
        arriving = [
            (output, tape.input(case.upstream_of(position, output.shape)))
            for position, output in enumerate(returned.values())
            if isinstance(output, Traced) and output.dtype != bool
        ]
        found = gradients(arriving, leaves) if arriving else dict.fromkeys(leaves)
        for name, gradient in found.items():
            results[f"grad/{name}"] = (
                np.zeros(leaves[name].value.shape) if gradient is None else gradient
            )
    return {name: _allowed(result, tape) for name, result in results.items()}


def thresholds(rule: Rule, case: RuleCase) -> set[float]:
    """The numbers that the formula adds or compares with, such as an ε."""
    tape = Tape("float64", 0)
    # Those that it meets before an undecidable step still count.
    with _blaming_the_reference(case), suppress(Undecidable):
        traced_outputs(rule, case, tape)
    return tape.thresholds


def _arguments(case: RuleCase) -> dict[str, Any]:
    return {one.name: one.array.copy() for one in case.inputs} | dict(case.scalars)


def _allowed(result: Any, tape: Tape) -> Expected:
    if not isinstance(result, Traced) and np.asarray(result).dtype.kind in "biu":
        return Within(result)
    if not isinstance(result, Traced) and np.asarray(result).dtype.kind != "f":
        raise BadInput(f"the reference must return arrays or numbers, not {type(result).__name__}")
    value = (tape.operand(result) * 1.0).value
    if (tape.held.round(exact(value)) != exact(value)).any():
        value = stored(value)
    # An infinity that is the same in every run is a value like any other.
    infinite = np.isinf(exact(value)) & (value.runs == value.runs[..., :1]).all(-1)
    return within_noise(exact(value), np.where(infinite, 0, spread(value)))


def _agrees(plain: Any, traced: Within) -> bool:
    if np.shape(plain) != np.shape(traced.value):
        return False
    error = np.abs(np.subtract(plain, traced.value, dtype=np.float64))
    return not (error > traced.allowance).any()


@contextmanager
def _blaming_the_reference(case: RuleCase) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except BadInput:
        raise
    except Exception as error:
        libraries = (Path(__file__).parents[1], Path(np.__file__).parent)
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, libraries))]
        where = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        if isinstance(error, UnknownFunction):
            raise BadInput(f"in the reference{where}: {error}") from error
        cause = f"{type(error).__name__}: {error}"
        raise BadInput(f"the reference raises{where}, on {case.describe()}: {cause}") from error
