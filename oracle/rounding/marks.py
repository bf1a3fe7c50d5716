"""Where correct code rounds otherwise than once for each NumPy operation in the stored format."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gradoracle.cases import FORMATS, Array, Format
from gradoracle.oracle.rounding.array import Precision, Rounded

P = ParamSpec("P")
T = TypeVar("T")
Axes = int | tuple[int, ...] | None

FUSING = ContextVar("fusing", default=False)
UNDERFLOWS = ContextVar("underflows", default=True)

_SHORTEST_SPLIT = 16
"""The terms that one 16-bit tensor-core instruction adds, in float32."""


def fused(formula: Callable[P, Array]) -> Callable[P, Array]:
    """The formula is one kernel: only its sums and its result round."""

    @wraps(formula)
    def kernel(*arguments: P.args, **options: P.kwargs) -> Array:
        with unrounded():
            result = formula(*arguments, **options)
        return stored(result)

    return kernel


def must_not_underflow(formula: Callable[P, T]) -> Callable[P, T]:
    """The formula's values round, but the specification lets none of them underflow."""

    @wraps(formula)
    def in_range(*arguments: P.args, **options: P.kwargs) -> T:
        with _setting(UNDERFLOWS, False):
            return formula(*arguments, **options)

    return in_range


def rounds_also(*steps: str) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """The result rounds once more for each named step, which libraries take beside the formula."""

    def decorate(formula: Callable[P, Array]) -> Callable[P, Array]:
        @wraps(formula)
        def with_steps(*arguments: P.args, **options: P.kwargs) -> Array:
            result = formula(*arguments, **options)
            for _ in steps:
                result = stored(result)
            return result

        return with_steps

    return decorate


def unrounded() -> Any:
    """A context in which only sums round."""
    return _setting(FUSING, True)


def exact(values: Any) -> Array:
    """The plain values, for decisions that every run must take alike."""
    return np.asarray(values.runs[..., 0] if isinstance(values, Rounded) else values)


def size_of(values: Any) -> Array:
    """|x| in the run where it is largest. A term that cancelled is as large as its error."""
    return np.asarray(np.abs(values.runs).max(-1) if isinstance(values, Rounded) else abs(values))


def stored(values: Any, role: str = "own", *, only_underflow: bool = False) -> Array:
    """Written out on the way, in a role's format."""
    if isinstance(values, Rounded):
        held_in = format_of(values, role)
        runs = values.simulation.round(values.runs, held_in, only_underflow=only_underflow)
        values = values.with_runs(runs)
    return values  # type: ignore[no-any-return]


def cast(values: Any, role: str) -> Array:
    """In a role's format from here on. The copy rounds only what that format cannot hold."""
    if isinstance(values, Rounded):
        old, new = values.precision.store, values.simulation.precision(role)
        values = replace(values, precision=new)
        if new.store.precision < old.precision or new.store.max_exponent < old.max_exponent:
            return stored(values, only_underflow=new.store.precision >= old.precision)
    return values  # type: ignore[no-any-return]


def wide(values: Any) -> Array:
    """In the format of its sums, where a kernel keeps its intermediate values."""
    if isinstance(values, Rounded):
        values = replace(values, precision=Precision(*[values.precision.accumulate] * 2))
    return values  # type: ignore[no-any-return]


def total(values: Any, axis: Axes = 0, role: str | None = None, depth: int | None = None) -> Array:
    """A sum that accumulates in a role's format. With `depth`, as one of so many terms."""
    if not isinstance(values, Rounded):
        return np.asarray(np.sum(values, axis))
    axes = axes_of(values, axis)
    terms = math.prod(values.shape[each] for each in axes)
    runs = values.runs.sum(axes)
    if terms < 2:
        return values.with_runs(runs)  # type: ignore[no-any-return]
    size = np.abs(values.runs).sum(axes)
    return stored(_added_up(values, runs, size, depth or terms, role, values.runs))


def total_of_copies(values: Any, copies: Array) -> Array:
    """The sum over a last axis whose elements each occur `copies` times, and round alike."""
    if not isinstance(values, Rounded):
        return np.asarray(values @ copies)
    runs, size = (copies @ each for each in (values.runs, np.abs(values.runs)))
    return _added_up(values, runs, size, int(copies.sum()) + 1, None, values.runs)  # type: ignore[no-any-return]


def product(left: Any, right: Any, role: str | None = None, sizes: Array | None = None) -> Array:
    """A matrix product that accumulates in a role's format. `sizes` may stand for |left|."""
    first = next((each for each in (left, right) if isinstance(each, Rounded)), None)
    if first is None:
        return np.asarray(left @ right)
    if right.ndim == 1:
        return product(left, right[:, None], role, sizes)[..., 0]
    if left.ndim == 1:
        return product(left[None], right, role, sizes)[..., 0, :]
    a, b = by_run(left), by_run(right)
    size = np.abs(a if sizes is None else by_run(sizes)) @ np.abs(b)
    # One more term stands for the rounding of the products.
    terms = left.shape[-1] + 1
    summed = _added_up(first, by_element(a @ b), by_element(size), terms, role, a, b)
    if "split-sums" in first.simulation.formats and format_of(first, "own").precision < 24:
        parts = math.ceil(left.shape[-1] / _SHORTEST_SPLIT)
        # Each part is stored, and so is each sum of parts.
        summed = chained(summed, by_element(size)[..., 0], parts + (parts > 1), "split-sums")
    return stored(in_tf32(summed, by_element(size)[..., 0], "tf32-products"))


def in_tf32(values: Any, size: Any, shortcut: str) -> Array:
    """A sum of products whose float32 factors are cut to TF32, if that shortcut is declared.

    Hardware may truncate, which is as far off as rounding to one bit fewer.
    """
    applies = isinstance(values, Rounded) and shortcut in values.simulation.formats
    if applies and values.precision.store.name == "float32":
        truncated = replace(FORMATS["tf32"], precision=FORMATS["tf32"].precision - 1)
        sizes = exact(size)[..., None]
        with _setting(FUSING, False):
            first, second = (values.simulation.round(sizes, truncated) - sizes for _ in range(2))
        values = values.with_runs(values.runs + first + second)
    return values  # type: ignore[no-any-return]


def chained(values: Any, size: Any, terms: int, role: str | None = None, of: Any = None) -> Array:
    """With the error of a sum of `terms` terms, whose sizes add up to `size`.

    `of` holds those terms, which an exactness proof needs to see.
    """
    if isinstance(values, Rounded):
        seen = runs_of(values if of is None else of)
        values = _added_up(values, values.runs, exact(size)[..., None], terms, role, seen)
    return values  # type: ignore[no-any-return]


def runs_of(values: Any) -> Any:
    """The runs of any operand, in a shape that broadcasts against another's."""
    if isinstance(values, Rounded):
        return values.runs
    return values if np.isscalar(values) else np.asarray(values)[..., None]


def by_run(matrices: Any) -> Array:
    """[..., runs, rows, columns], for NumPy's functions of matrices."""
    return np.ascontiguousarray(runs_of(matrices).swapaxes(-1, -2).swapaxes(-2, -3))


def by_element(matrices: Array) -> Array:
    """The inverse of `by_run`."""
    return matrices.swapaxes(-2, -3).swapaxes(-1, -2)


def axes_of(values: Rounded, axis: Axes) -> tuple[int, ...]:
    every = range(values.ndim)
    return tuple(every) if axis is None else tuple(every[each] for each in np.atleast_1d(axis))


def format_of(values: Rounded, role: str) -> Format:
    """A role's format; `own` is the array's."""
    if role == "own":
        return values.precision.store
    return FORMATS.get(role) or values.simulation.formats[role]


def _added_up(
    first: Rounded, runs: Array, size: Array, terms: int, role: str | None, *factors: Array
) -> Any:
    held_in = format_of(first, role) if role else first.precision.accumulate
    return first.with_runs(first.simulation.add_up(runs, size, terms, held_in, factors))


@contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
