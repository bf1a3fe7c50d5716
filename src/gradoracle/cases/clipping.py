"""Cases of the clipping family. docs/clipping.md specifies each operation's outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gradoracle.cases.arrays import Array
from gradoracle.cases.case import Case, counted
from gradoracle.cases.facts import Convention, Operation

NORM_TYPES = (2.0, 1.0, math.inf)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Gradients(Case):
    gradients: tuple[Array | None, ...]
    """None stands for a parameter that has no gradient."""
    layout: str = "contiguous"

    @property
    def present(self) -> dict[int, Array]:
        return {i: gradient for i, gradient in enumerate(self.gradients) if gradient is not None}

    def trait_table(self) -> dict[str, bool]:
        present = self.present.values()
        return {
            "several-tensors": len(present) > 1,
            "missing-gradient": len(present) < len(self.gradients),
            "empty-tensor": any(gradient.size == 0 for gradient in present),
            "scalar-tensor": any(gradient.ndim == 0 for gradient in present),
            "long-tensor": any(gradient.size > 64 for gradient in present),
            "non-contiguous": self.layout != "contiguous",
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class NormClipCase(_Gradients):
    max_norm: float
    norm_type: float = 2.0

    def describe(self) -> str:
        clip = f"{self.norm_type:g}-norm clipped to {self.max_norm:.4g}"
        return f"{describe_tensors(self.present.values())}, {clip}"

    def trait_table(self) -> dict[str, bool]:
        norm = norm_of(self.present.values(), self.norm_type)
        return super().trait_table() | norm_traits([norm], self.max_norm, self.norm_type)


@dataclass(frozen=True, eq=False, kw_only=True)
class ValueClipCase(_Gradients):
    limit: float

    def describe(self) -> str:
        return f"{describe_tensors(self.present.values())}, clipped to ±{self.limit:.4g}"

    def trait_table(self) -> dict[str, bool]:
        present = self.present.values()
        return super().trait_table() | {
            "above-limit": any((gradient > self.limit).any() for gradient in present),
            "below-negative-limit": any((gradient < -self.limit).any() for gradient in present),
            "infinite-element": any(np.isinf(gradient).any() for gradient in present),
        }


def norm_of(tensors: Iterable[Array], norm_type: float) -> float:
    """For traits and strategies, which only need to know a case's size."""
    values = np.concatenate([np.zeros(1), *(tensor.ravel() for tensor in tensors)])
    if norm_type == 2:
        return float(np.hypot.reduce(values))
    return float(np.linalg.norm(values, norm_type))


def norm_traits(norms: list[float], limit: float, norm_type: float) -> dict[str, bool]:
    return {
        "1-norm": norm_type == 1,
        "inf-norm": norm_type == math.inf,
        "over-limit": any(norm > limit for norm in norms),
        "far-over-limit": any(norm > 100 * limit for norm in norms),
        "near-limit": any(norm != limit and 0.7 < norm / limit < 1.5 for norm in norms),
        "far-under-limit": any(norm < limit / 100 for norm in norms),
        "near-epsilon": any(1e-7 <= norm < 1e-4 for norm in norms),
        "below-epsilon": any(norm < 1e-7 for norm in norms),
    }


def describe_tensors(tensors: Iterable[Array]) -> str:
    shown = list(tensors)
    if sum(tensor.size for tensor in shown) <= 4:
        rows = (", ".join(f"{value:.4g}" for value in tensor.ravel()) for tensor in shown)
        return "gradient " + " ".join(f"[{row}]" for row in rows)
    shapes = " ".join(str(list(tensor.shape)) for tensor in shown)
    return f"{counted(len(shown), 'gradient')} of shape {shapes}"


EPSILON = Convention((1e-6, 0.0))
"""Added to the norm before the limit is divided by it."""

CLIP_BY_NORM = Operation(
    name="clip_by_norm",
    case_type=NormClipCase,
    choices={"norm_type": NORM_TYPES},
    conventions={"epsilon": EPSILON},
)
CLIP_BY_VALUE = Operation(name="clip_by_value", case_type=ValueClipCase)

OPERATIONS = (CLIP_BY_NORM, CLIP_BY_VALUE)
