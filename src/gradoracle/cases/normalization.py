"""Cases of the normalization family. docs/operations/normalization.md has their outputs."""

from dataclasses import dataclass

import numpy as np

from gradoracle.cases.arrays import Array
from gradoracle.cases.case import Case
from gradoracle.cases.facts import Convention, Operation
from gradoracle.cases.formats import FORMATS
from gradoracle.cases.normalization_moments import FactoredMoments, Moments, moment_traits
from gradoracle.cases.optimizers import ADAFACTOR_STEPS as ADAFACTOR_STEPS
from gradoracle.cases.optimizers import ADAM_STEPS as ADAM_STEPS
from gradoracle.cases.optimizers import MUON_STEPS as MUON_STEPS
from gradoracle.cases.projection import COMBINE, SKETCH_CHOICES, TRANSFORMER_CHOICES
from gradoracle.cases.projection_sketches import SketchCase, TransformerCase


@dataclass(frozen=True, eq=False, kw_only=True)
class NormalizeCase(Case):
    moments: Moments
    """The normalizer's."""
    weight: Array
    """Gradients [..., out, in]."""
    bias: Array | None = None
    """Gradients [..., out]."""
    epsilon: float | None = None
    """None leaves it to the library, whose values are conventions."""
    layout: str = "contiguous"
    """How the tensors are to be stored: `contiguous`, `transposed` or `strided`."""

    def describe(self) -> str:
        return f"gradient of shape {list(self.weight.shape)}, {self.moments.kind} normalizer"

    def trait_table(self) -> dict[str, bool]:
        outputs, inputs = self.weight.shape[-2:]
        return moment_traits(self.moments) | {
            "batched": self.weight.ndim > 2,
            "bias": self.bias is not None,
            "square-weight": outputs == inputs > 1,
            "given-epsilon": self.epsilon is not None,
            "non-contiguous": self.layout != "contiguous",
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class ConversionCase(Case):
    """Full moments are to be factored, and factored ones expanded."""

    moments: Moments
    """Those to convert."""

    def describe(self) -> str:
        if isinstance(self.moments, FactoredMoments):
            return f"factored moments of shape [{len(self.moments.row)}, {len(self.moments.col)}]"
        return f"full moments of shape {list(self.moments.weight.shape)}"

    def trait_table(self) -> dict[str, bool]:
        moments, store = self.moments, FORMATS[self.dtype]
        empty = beyond = False
        if isinstance(moments, FactoredMoments):
            empty = not moments.row.any()
            # Roots, since the products themselves may not fit float64.
            roots = np.outer(np.sqrt(moments.row), np.sqrt(moments.col))
            outside = (roots < store.smallest_normal**0.5) | (roots > store.largest**0.5)
            beyond = bool(outside[roots > 0].any())
        return moment_traits(moments) | {
            "bias": moments.bias is not None,
            "all-rows-zero": empty,
            "product-out-of-range": beyond,
        }


_NORMALIZERS = {"normalizer": ("adam", "adafactor")}
_EPSILONS = {
    "adam_epsilon": Convention((1e-8, 1e-6, 0.0)),
    "adam_epsilon_place": Convention(("outside-root", "inside-root")),
    "adafactor_epsilon": Convention((1e-30, 1e-16, 0.0)),
    "adafactor_bias_epsilon": Convention((1e-30, 1e-8, 0.0)),
}

NORMALIZE = Operation(
    name="normalize", case_type=NormalizeCase, choices=_NORMALIZERS, conventions=_EPSILONS
)
CONVERT_MOMENTS = Operation(name="convert_moments", case_type=ConversionCase, choices=_NORMALIZERS)
SKETCH_NORMALIZED = Operation(
    name="sketch_normalized",
    case_type=SketchCase,
    choices={**SKETCH_CHOICES, **_NORMALIZERS, "storage": ("plain", "transposed")},
    conventions=_EPSILONS,
    formats=COMBINE,
)
SKETCH_NORMALIZED_TRANSFORMER = Operation(
    name="sketch_normalized_transformer",
    case_type=TransformerCase,
    choices={**TRANSFORMER_CHOICES, **_NORMALIZERS},
    conventions=_EPSILONS,
    formats=COMBINE,
)

OPERATIONS = (
    NORMALIZE,
    CONVERT_MOMENTS,
    SKETCH_NORMALIZED,
    SKETCH_NORMALIZED_TRANSFORMER,
    ADAM_STEPS,
    ADAFACTOR_STEPS,
    MUON_STEPS,
)
