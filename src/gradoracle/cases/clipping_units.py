"""Adaptive gradient clipping, in which each unit of a weight has a limit of its own."""

import math
from dataclasses import dataclass

import numpy as np

from gradoracle.cases.arrays import Array
from gradoracle.cases.case import Case, counted


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitClipCase(Case):
    """A unit is a slice along the first axis, or all of a vector or a scalar."""

    weights: tuple[Array, ...]
    """The parameters."""
    gradients: tuple[Array | None, ...]
    """One for each weight; None if it has none."""
    factor: float
    """c."""
    least_weight_norm: float = 1e-3
    """ε."""
    norm_type: float = 2.0
    """p: 1, 2 or infinity."""
    layout: str = "contiguous"
    """How the tensors are to be stored: `contiguous`, `transposed` or `strided`."""

    def __post_init__(self) -> None:
        pairs = zip(self.weights, self.gradients, strict=True)
        if any(gradient is not None and gradient.shape != w.shape for w, gradient in pairs):
            raise ValueError("each gradient must have the shape of its weight")

    @property
    def present(self) -> dict[int, Array]:
        return {i: gradient for i, gradient in enumerate(self.gradients) if gradient is not None}

    def describe(self) -> str:
        shapes = " ".join(str(list(weight.shape)) for weight in self.weights)
        clip = f"each unit's {self.norm_type:g}-norm clipped to {self.factor:.4g} of its weight's"
        return f"{counted(len(self.weights), 'weight')} of shape {shapes}, {clip}"

    def trait_table(self) -> dict[str, bool]:
        present, p = self.present, self.norm_type
        sizes = np.concatenate([[], *(unit_sizes(self.weights[i], p) for i in present)])
        norms = np.concatenate([[], *(unit_sizes(gradient, p) for gradient in present.values())])
        over = norms > self.factor * np.maximum(sizes, self.least_weight_norm)
        shapes = [gradient.shape for gradient in present.values()]
        return {
            "1-norm": p == 1,
            "inf-norm": p == math.inf,
            "several-tensors": len(present) > 1,
            "missing-gradient": len(present) < len(self.weights),
            "scalar-tensor": () in shapes,
            "matrix": any(len(shape) == 2 for shape in shapes),
            "kernel": any(len(shape) > 2 for shape in shapes),
            "long-unit": any(units_of(gradient).shape[1] > 64 for gradient in present.values()),
            "over-limit": bool(over.any()),
            "on-both-sides": bool(over.any() and not over.all()),
            "weight-under-floor": bool((sizes < self.least_weight_norm).any()),
            "given-floor": self.least_weight_norm != 1e-3,
            "zero-gradient-unit": bool((norms == 0).any()),
            "tiny-norm-over-limit": bool((over & (norms < 1e-6)).any()),
            "non-contiguous": self.layout != "contiguous",
        }


def units_of(tensor: Array) -> Array:
    """[units, elements]"""
    return tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)


def unit_sizes(tensor: Array, norm_type: float) -> Array:
    """For traits and strategies, which only need to know a case's size."""
    return np.asarray(np.linalg.norm(units_of(tensor), norm_type, axis=1))
