"""Cases of the projection family. docs/operations/projection.md has each operation's outputs."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from gradoracle.cases import low_rank
from gradoracle.cases.case import Case, counted
from gradoracle.cases.facts import Operation, UnderAutocast
from gradoracle.cases.layers import LAYER_ORDERS, Convolution, Embedding, Linear, layer_traits
from gradoracle.cases.projection_layers import AnyLayer, further_layer_traits, shape_traits
from gradoracle.cases.projection_sketches import (
    PROJECTION_CHOICES,
    Architecture,
    Projection,
    SketchCase,
    Storage,
    TransformerCase,
    projection_traits,
)

LAYER_KINDS = (
    "linear",
    "linear",
    "conv1d",
    "conv2d",
    "conv2d",
    "conv3d",
    "embedding",
    "layer-norm",
    "rms-norm",
    "group-norm",
    "instance-norm",
    "embedding-bag",
)
# It has no trait, and stands in where a case has none of the common layers.
_PLAIN_LAYER = Linear(inputs=np.ones((1, 1)), upstream=np.ones((1, 1)))


@dataclass(frozen=True, eq=False, kw_only=True)
class PerExampleCase(Case):
    """Layers side by side in one model. Each has its own input and upstream gradient."""

    layers: tuple[AnyLayer, ...]
    """Each holds its own `inputs` and `upstream` gradient, with the example first."""
    second_call: AnyLayer | None = None
    """The first layer is called again in the same forward pass, on this data."""
    transposed: bool = False
    """Each `Linear` stores its weight as [in, out], as the Conv1D of transformers does."""
    mean_loss: bool = False
    """The upstream gradients are those of the batch's mean, so an example's own is N times it."""
    sequence_first: bool = False
    """The model is given its first two axes swapped, with the example second."""

    @property
    def examples(self) -> int:
        return len(self.layers[0].inputs)

    @property
    def calls(self) -> list[tuple[int, AnyLayer]]:
        """Each call's data, with the number of the layer that it goes to."""
        return [*enumerate(self.layers), *([(0, self.second_call)] if self.second_call else [])]

    def describe(self) -> str:
        shown = ", ".join(layer.describe() for layer in self.layers)
        return shown + (", the first called twice" if self.second_call else "")

    def factors(self) -> dict[str, float]:
        return {"the batch size": self.examples}

    def trait_table(self) -> dict[str, bool]:
        layers = [layer for _, layer in self.calls]
        common = [layer for layer in layers if isinstance(layer, Linear | Convolution | Embedding)]
        traits = layer_traits(*common or [_PLAIN_LAYER])
        own = {
            "several-layers": len(self.layers) > 1,
            "several-examples": self.examples > 1,
            "non-contiguous-input": any(
                getattr(layer, "layout", "contiguous") != "contiguous" for layer in layers
            ),
            "called-twice": self.second_call is not None,
            "transposed-storage": self.transposed,
            "mean-loss": self.mean_loss,
            "sequence-first": self.sequence_first,
        }
        return traits | further_layer_traits(*layers) | shape_traits(*layers) | own


@dataclass(frozen=True, eq=False, kw_only=True)
class MatricesCase(Case):
    """Asks for the matrices that would project `layers` gradients of shape [outputs, inputs]."""

    projections: tuple[Projection, ...]
    """They differ in their seeds alone."""
    layers: int
    """How many gradients."""
    outputs: int
    """A gradient's rows."""
    inputs: int
    """A gradient's columns."""

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each matrix by its name, `side/l0/s0`: the side, the layer and the projection."""
        return {
            f"{side}/l{layer}/s{number}": (projection.size, width)
            for number, projection in enumerate(self.projections)
            for layer in range(self.layers)
            for side, width in projection.widths(self.outputs, self.inputs).items()
        }

    def describe(self) -> str:
        first = self.projections[0]
        return (
            f"{counted(self.layers, 'gradient')} of shape [{self.outputs}, {self.inputs}] "
            f"projected to {first.size} ({first.sides}, {first.distribution}), "
            f"{counted(len(self.projections), 'seed')}"
        )

    def trait_table(self) -> dict[str, bool]:
        shapes = self.shapes.values()
        traits = projection_traits(self.projections[-1])
        del traits["projected"]
        return traits | {
            "several-layers": self.layers > 1,
            "several-seeds": len(self.projections) > 1,
            "size-below-width": any(size < width for size, width in shapes),
            "size-above-width": any(size > width for size, width in shapes),
            "large-matrix": all(size * width >= 1024 for size, width in shapes),
            "very-wide-matrix": any(width > 2**16 for _, width in shapes),
        }


COMBINE = {"combine": "cell"}
"""Sums over the examples, over a layer's calls and into an embedding's rows."""

PER_EXAMPLE_GRADIENTS = Operation(
    name="per_example_gradients",
    case_type=PerExampleCase,
    choices={
        "layer": LAYER_KINDS,
        "transposed": (False, False, True),
        "called_twice": (False, False, False, True),
        "mean_loss": (False, False, True),
        "sequence_first": (False,) * 6 + (True,),
    },
    formats=COMBINE,
    orders=LAYER_ORDERS,
    # Autocast leaves the other layers in float32, where the float32 cells check them.
    autocast=UnderAutocast(choices={"layer": ("linear", "linear", "conv1d", "conv2d", "conv3d")}),
)

SKETCH_CHOICES = {
    **PROJECTION_CHOICES,
    "heads": (False, False, True),
    "per_token": (False, False, False, True),
    "reload": (False, False, False, True),
}
TRANSFORMER_CHOICES = {
    **PROJECTION_CHOICES,
    "architecture": get_args(Architecture),
    "heads": (False, False, True),
    "per_token": (False, False, True),
}

SKETCH_GRADIENTS = Operation(
    name="sketch_gradients",
    case_type=SketchCase,
    choices={
        **SKETCH_CHOICES,
        "layer": ("linear",) * 55 + ("conv1d",) * 3 + ("conv2d", "conv3d"),
        "storage": ("plain", "plain", "transposed", *get_args(Storage)),
    },
    formats=COMBINE,
)
SKETCH_TRANSFORMER = Operation(
    name="sketch_transformer",
    case_type=TransformerCase,
    choices=TRANSFORMER_CHOICES,
    extras={
        "judged_loss": (False,) + (True,) * 7,
        "log_odds": (False, False, False, True),
        "smoothed_loss": (False, False, True),
    },
    formats={**COMBINE, "loss": "float32"},
)
PROJECTION_MATRICES = Operation(
    name="projection_matrices", case_type=MatricesCase, choices=PROJECTION_CHOICES
)

OPERATIONS = (
    PER_EXAMPLE_GRADIENTS,
    SKETCH_GRADIENTS,
    SKETCH_TRANSFORMER,
    PROJECTION_MATRICES,
    *low_rank.OPERATIONS,
)
