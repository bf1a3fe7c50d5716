"""Cases of the clipping family. docs/operations/clipping.md has each operation's outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gradoracle.cases.arrays import Array
from gradoracle.cases.case import Case, counted
from gradoracle.cases.clipping_units import UnitClipCase
from gradoracle.cases.facts import Convention, Operation
from gradoracle.cases.formats import FORMATS, resolve_format
from gradoracle.cases.layers import LAYER_ORDERS, Layer, layer_traits
from gradoracle.cases.training import STEP_CHOICES, STEP_FORMATS, StepsCase, Window

NORM_TYPES = (2.0, 1.0, math.inf)
_OTHER_NORMS = {"other_norm": (None,) * 6 + (3.0, 1.5)}


@dataclass(frozen=True, eq=False, kw_only=True)
class _Gradients(Case):
    gradients: tuple[Array | None, ...]
    """None stands for a parameter that has no gradient."""
    layout: str = "contiguous"
    """How the tensors are to be stored: `contiguous`, `transposed` or `strided`."""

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
            "over-256-elements": any(gradient.size > 256 for gradient in present),
            "many-tensors": len(present) > 32,
            "non-contiguous": self.layout != "contiguous",
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class NormClipCase(_Gradients):
    max_norm: float
    """The limit c."""
    norm_type: float = 2.0
    """p: 1, 2 or infinity, or an `other_norm`."""

    def describe(self) -> str:
        clip = f"{self.norm_type:g}-norm clipped to {self.max_norm:.4g}"
        return f"{describe_tensors(self.present.values())}, {clip}"

    def trait_table(self) -> dict[str, bool]:
        norm = norm_of(self.present.values(), self.norm_type)
        store, wide = FORMATS[self.dtype], resolve_format("wide", self.dtype)
        squared = norm * norm if self.norm_type == 2 else 1.0
        range_traits = {
            "factor-underflows": min(self.max_norm, 1) / (norm or 1) < store.smallest_normal,
            "reciprocal-overflows": 1 / (norm + 1e-6) > store.largest,
            "squares-overflow": squared > wide.largest,
            "squares-underflow": norm > 0 and squared < wide.smallest_normal / wide.roundoff,
        }
        traits = norm_traits([norm], self.max_norm, self.norm_type)
        traits["barely-over-limit"] = 1 < norm / (self.max_norm or 1) < 1.005
        return super().trait_table() | traits | range_traits


@dataclass(frozen=True, eq=False, kw_only=True)
class ValueClipCase(_Gradients):
    limit: float
    """c."""

    def describe(self) -> str:
        return f"{describe_tensors(self.present.values())}, clipped to ±{self.limit:.4g}"

    def trait_table(self) -> dict[str, bool]:
        present = self.present.values()
        return super().trait_table() | {
            "above-limit": any((gradient > self.limit).any() for gradient in present),
            "below-negative-limit": any((gradient < -self.limit).any() for gradient in present),
            "infinite-element": any(np.isinf(gradient).any() for gradient in present),
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class LongNormCase(Case):
    """One gradient too long to store in a case: `pattern`, `repeats` times over."""

    large_counts = ("repeats",)

    pattern: Array
    """A vector."""
    repeats: int
    """How often it occurs."""
    norm_type: float = 2.0
    """p: 1, 2 or infinity."""

    def describe(self) -> str:
        repeated = f"{describe_tensors([self.pattern])} repeated {self.repeats} times"
        return f"{repeated}, {self.norm_type:g}-norm"

    def trait_table(self) -> dict[str, bool]:
        size = self.pattern.size * self.repeats
        return {
            "1-norm": self.norm_type == 1,
            "inf-norm": self.norm_type == math.inf,
            "over-2^16-elements": size > 2**16,
            "over-2^24-elements": size > 2**24,
        }


@dataclass(frozen=True, kw_only=True)
class Edit:
    """What the user does to the unscaled, averaged gradient between backward and step."""

    kind: Literal["clamp", "multiply"]
    amount: float
    parameters: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class ClippedStepsCase(StepsCase):
    clip: Literal["norm", "value", "none"] = "norm"
    """What is clipped."""
    limit: float
    """c."""
    norm_type: float = 2.0
    """p: 1, 2 or infinity, or an `other_norm`."""
    inspect: bool = False
    """Whether the gradient is read before it is clipped. Reading it can change a library's path."""
    edit: Edit | None = None
    """Only in `edited_steps`."""

    def overflows(self, window: Window) -> bool:
        """Whether some rank's backward pass gives an infinity or a NaN."""
        largest = FORMATS[self.dtype].largest / self.loss_scale * self.microbatches
        return not all(
            (np.abs(gradient) <= min(largest, FORMATS["float64"].largest)).all()
            for microbatch in window
            for gradients in microbatch
            for gradient in gradients
            if gradient is not None
        )

    def describe(self) -> str:
        clip = {
            "norm": f"{self.norm_type:g}-norm clipped to {self.limit:.4g}",
            "value": f"clipped to ±{self.limit:.4g}",
            "none": "no clipping",
        }[self.clip]
        edit = f", edit: {self.edit.kind} by {self.edit.amount:.4g}" if self.edit else ""
        return f"{super().describe()}, {clip}{edit}"

    def trait_table(self) -> dict[str, bool]:
        finite = [window for window in self.windows if not self.overflows(window)]
        norms = [window_norm(window, self.norm_type) for window in finite if self.clip == "norm"]
        traits = super().trait_table() | norm_traits(norms, self.limit, self.norm_type)
        traits |= {
            "by-value": self.clip == "value",
            "no-clipping": self.clip == "none",
            "inspected": self.inspect,
            "non-finite": len(finite) < len(self.windows),
            "nan": any(np.isnan(gradient).any() for gradient in self.all_gradients()),
            "step-after-skip": any(map(self.overflows, self.windows[:-1])),
        }
        if self.dtype == "float16":
            store, squares = FORMATS[self.dtype], [n * n for n in norms if self.norm_type == 2]
            # The margin is for a norm that rounding lifts over the edge.
            traits["squared-norm-overflows"] = any(s > 0.98 * store.largest for s in squares)
            traits["squared-norm-underflows"] = any(0 < s < store.smallest_normal for s in squares)
        if self.edit:
            traits["edited"] = True
            traits["multiplying-edit"] = self.edit.kind == "multiply"
            traits["partial-edit"] = len(self.edit.parameters) < len(self.shapes)
        return traits


@dataclass(frozen=True, eq=False, kw_only=True)
class ExampleClipCase(Case):
    """Independent layers on one batch. An example's loss is Σ ⟨layer's output, upstream⟩."""

    layers: tuple[Layer, ...]
    """Each holds its own `inputs` and `upstream` gradient, with the example first."""
    limits: tuple[float, ...]
    """One for the whole model, or with `per_layer` one for each weight and each bias."""
    per_layer: bool = False
    """Whether each parameter is clipped on its own."""
    expected_batch_size: int | None = None
    """With it the loss is a mean, and without it a sum."""
    passes: int = 1
    """The batch goes through in this many equal parts."""
    virtual_steps: bool = False
    """Whether the parts make up one batch, as opposed to being accumulated batches."""

    @property
    def examples(self) -> int:
        return len(self.layers[0].inputs)

    def describe(self) -> str:
        limits = ", ".join(f"{limit:.4g}" for limit in self.limits)
        layers = "; ".join(layer.describe() for layer in self.layers)
        return f"{layers}; each example clipped to {limits}"

    def trait_table(self) -> dict[str, bool]:
        traits = layer_traits(*self.layers)
        if self.dtype == "float16":
            sizes = (np.abs(example).max() for layer in self.layers for example in layer.upstream)
            lossy = FORMATS[self.dtype].smallest_normal / 4
            traits["upstream-squares-underflow"] = any(0 < size * size < lossy for size in sizes)
        return traits | {
            "per-layer": self.per_layer,
            "mean-loss": self.expected_batch_size is not None,
            "accumulated-passes": self.passes > 1 and not self.virtual_steps,
            "virtual-steps": self.passes > 1 and self.virtual_steps,
            "near-epsilon": min(self.limits) < 1e-4,
        }

    def factors(self) -> dict[str, float]:
        return {
            "the batch size": self.examples,
            "the expected batch size": self.expected_batch_size or 1,
            "the number of passes": self.passes,
        }


def window_norm(window: Window, norm_type: float) -> float:
    """The norm of a window's mean gradient."""
    rows = [gradients for microbatch in window for gradients in microbatch]
    columns = ([g for g in column if g is not None] for column in zip(*rows, strict=True))
    return norm_of((np.sum(used, axis=0) / len(rows) for used in columns), norm_type)


def norm_of(tensors: Iterable[Array], norm_type: float) -> float:
    """For traits and strategies, which only need to know a case's size."""
    values = np.concatenate([np.zeros(1), *(tensor.ravel() for tensor in tensors)])
    if norm_type == 2:
        return float(np.hypot.reduce(values))
    return float(np.linalg.norm(values, norm_type))


def norm_traits(norms: list[float], limit: float, norm_type: float) -> dict[str, bool]:
    return {
        **({} if norm_type in NORM_TYPES else {"other-norm": True}),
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
    extras=_OTHER_NORMS,
    conventions={"epsilon": EPSILON},
)
CLIP_BY_VALUE = Operation(name="clip_by_value", case_type=ValueClipCase)

LONG_NORM = Operation(name="long_norm", case_type=LongNormCase, choices={"norm_type": NORM_TYPES})
CLIPPED_STEPS = Operation(
    name="clipped_steps",
    case_type=ClippedStepsCase,
    choices={
        **STEP_CHOICES,
        "clip": ("norm",) * 5 + ("value", "none"),
        "norm_type": NORM_TYPES,
        "non_finite": (None,) * 6 + ("inf", "nan", "overflow"),
    },
    extras=_OTHER_NORMS,
    conventions={"epsilon": EPSILON},
    formats=STEP_FORMATS,
)
EDITED_STEPS = replace(CLIPPED_STEPS, name="edited_steps")
CLIP_PER_EXAMPLE = Operation(
    name="clip_per_example",
    case_type=ExampleClipCase,
    choices={
        "layer": ("linear", "linear", "conv2d", "conv2d", "embedding", "conv1d", "conv3d"),
        "per_layer": (False, True),
        "passes": ("one", "one", "accumulated", "virtual"),
    },
    conventions={"epsilon": EPSILON, "example_norm": Convention(("direct", "gram"))},
    orders={
        **LAYER_ORDERS,
        "norm-by-gram": "an example's squared norm is a sum of products of Gram matrices",
    },
)
CLIP_BY_UNIT = Operation(
    name="clip_by_unit",
    case_type=UnitClipCase,
    choices={"norm_type": NORM_TYPES},
    conventions={"least_gradient_norm": Convention((1e-6, 0.0))},
)

OPERATIONS = (
    CLIP_BY_NORM,
    CLIP_BY_VALUE,
    LONG_NORM,
    CLIPPED_STEPS,
    EDITED_STEPS,
    CLIP_PER_EXAMPLE,
    CLIP_BY_UNIT,
)
