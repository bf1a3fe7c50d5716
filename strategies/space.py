"""The cases that one cell can run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from hypothesis import strategies as st

from gradoracle.cases import FORMATS, DType, Format, Scalar
from gradoracle.cases.mesh import Mesh, OnMesh, also_flat

T = TypeVar("T")

# Into larger draws Hypothesis mixes constants from whichever modules happen to be imported, so a
# seed would give other cases in a worker than in the main process.
_LARGEST_DRAW = 64


@also_flat
@dataclass(frozen=True, kw_only=True)
class Space(OnMesh):
    dtype: DType = "float32"
    meshes: tuple[Mesh, ...] = ()
    """Those that a case may draw, if there are others than `mesh`."""
    choices: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    """The operation's choices, less those that the variant cannot run."""
    options: Mapping[str, tuple[Scalar, ...]] = field(default_factory=dict)
    elements: int = 2**22
    """The most in one tensor of a real-size case."""
    tf32: bool = False
    """Whether float32 products run in TF32."""

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def weight_format(self) -> Format:
        return FORMATS["float32" if "autocast" in self.options else self.dtype]

    @property
    def product_format(self) -> Format:
        """Of the factors of a matrix product."""
        return FORMATS["tf32" if self.tf32 and self.dtype == "float32" else self.dtype]

    def choose(self, draw: st.DrawFn, name: str) -> Any:
        return pick(draw, self.choices[name])

    def draw_mesh(self, draw: st.DrawFn) -> Mesh:
        return pick(draw, self.meshes or (self.mesh,))

    def draw_options(self, draw: st.DrawFn) -> dict[str, Scalar]:
        return {name: pick(draw, values) for name, values in self.options.items()}


def pick(draw: st.DrawFn, values: Sequence[T]) -> T:
    """One of `values`, shrinking towards the first. Repeat a value to favour it."""
    return values[_position(draw, len(values))]


def between(draw: st.DrawFn, low: int, high: int) -> int:
    """An integer from `low` to `high` inclusive, evenly, shrinking towards `low`."""
    return pick(draw, range(low, high + 1))


def sometimes(draw: st.DrawFn, one_in: int = 2) -> bool:
    return between(draw, 1, one_in) == one_in


def _position(draw: st.DrawFn, count: int) -> int:
    if count <= _LARGEST_DRAW:
        return draw(_positions(count)) if count > 1 else 0
    high = _position(draw, -(-count // _LARGEST_DRAW))
    return (high * _LARGEST_DRAW + draw(_positions(_LARGEST_DRAW))) % count


@cache
def _positions(count: int) -> st.SearchStrategy[int]:
    # Cached, because building and validating a strategy costs more than drawing from it.
    return st.sampled_from(range(count))
