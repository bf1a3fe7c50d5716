"""Cases in which per-example gradients are normalized, split into heads and projected.

The projection family leaves out the moments, and the normalization family puts them in.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import numpy as np
from pydantic import Field

from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.arrays import Array, IntArray
from gradoracle.cases.case import Case, counted
from gradoracle.cases.formats import FORMATS
from gradoracle.cases.layers import Convolution, Linear
from gradoracle.cases.normalization_moments import (
    FactoredMoments,
    FullMoments,
    Moments,
    moment_traits,
)
from gradoracle.cases.projection_layers import shape_traits

Sides = Literal["both", "flat", "left", "right"]
Distribution = Literal["rademacher", "normal"]
Storage = Literal["plain", "transposed", "expert", "transposed-expert"]
Architecture = Literal["gpt2", "phi3"]

PROJECTION_CHOICES = {
    "sides": ("both", *get_args(Sides)),
    "distribution": get_args(Distribution),
    "seeded": (False, True),
}
LAYERS_PER_BLOCK = 4
"""A transformer block calls its attention's input and output layer, then its MLP's."""


@dataclass(frozen=True, kw_only=True)
class Projection:
    size: int
    """p, the number of rows of each matrix."""
    sides: Sides = "both"
    distribution: Distribution = "rademacher"
    seed: int | None = None
    """None leaves it to the library."""

    def widths(self, outputs: int, inputs: int) -> dict[str, int]:
        """The number of columns of each matrix that projects an [outputs, inputs] gradient."""
        widths = {"left": outputs, "right": inputs, "flat": outputs * inputs}
        used = ("left", "right") if self.sides == "both" else (self.sides,)
        return {side: widths[side] for side in used}


@dataclass(frozen=True, eq=False, kw_only=True)
class Sketched:
    """A layer, and what happens to its gradient before projection. A `Linear` sees [N, S, in]."""

    layer: Annotated[Linear | Convolution, Field(discriminator="kind")]
    storage: Storage = "plain"
    """`transposed` weights are [in, out]. An `expert` is a slice of a fused MoE parameter."""
    heads: int | None = None
    """Splits the rows into so many equal blocks, each projected on its own."""
    moments: Moments | None = None
    """They normalize the gradient before it is projected."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Sketching(Case):
    projection: Projection | None = None
    """None for no projection."""
    include_bias: bool = False
    """Whether a layer's bias becomes a last column."""

    def trait_table(self) -> dict[str, bool]:
        return {"include-bias": self.include_bias} | projection_traits(self.projection)

    def factors(self) -> dict[str, float]:
        size = self.projection.size if self.projection else 1
        return {"the projection size": size, "the root of the projection size": size**0.5}

    def _describe_projection(self) -> str:
        if not self.projection:
            return "not projected"
        return f"projected to {self.projection.size} ({self.projection.sides})"


@dataclass(frozen=True, eq=False, kw_only=True)
class SketchCase(_Sketching):
    layers: tuple[Sketched, ...]
    """They stand side by side, each with its own data."""
    token_mask: IntArray | None = None
    """[N, S]. If given, there is one gradient for each marked position, not for each example."""
    reload: bool = False
    """Run again with settings and moments that were saved to disk and loaded."""

    @property
    def examples(self) -> int:
        return len(self.layers[0].layer.inputs)

    def describe(self) -> str:
        return f"{', '.join(map(_describe_part, self.layers))}, {self._describe_projection()}"

    def factors(self) -> dict[str, float]:
        return super().factors() | {"the batch size": self.examples}

    def trait_table(self) -> dict[str, bool]:
        layers = [part.layer for part in self.layers]
        linear = [layer for layer in layers if isinstance(layer, Linear)]
        convolutions = [layer for layer in layers if isinstance(layer, Convolution)]
        widths = [n for layer in linear for n in (layer.inputs.shape[-1], layer.upstream.shape[-1])]
        size = self.projection.size if self.projection else None
        traits = {
            "several-layers": len(layers) > 1,
            "several-examples": self.examples > 1,
            "several-positions": any(layer.inputs.shape[1] > 1 for layer in linear),
            "bias": any(layer.bias for layer in layers),
            "mixed-bias": len({layer.bias for layer in layers}) > 1,
            "non-contiguous-input": any(layer.layout != "contiguous" for layer in layers),
            "transposed-storage": any("transposed" in part.storage for part in self.layers),
            "heads": any(part.heads for part in self.layers),
            "per-token": self.token_mask is not None,
            "reload": self.reload,
            "size-below-width": size is not None and any(size < width for width in widths),
            "size-above-width": size is not None and any(size > width for width in widths),
        }
        if any(part.moments for part in self.layers):
            traits |= self._moment_traits()
        else:
            traits |= {
                "expert": any("expert" in part.storage for part in self.layers),
                "long-sequence": any(layer.inputs.shape[1] > 16 for layer in linear),
                "convolution": bool(convolutions),
                "image": any(layer.inputs.ndim > 3 for layer in convolutions),
                "equal-axes": any(map(_has_equal_axes, convolutions)),
            }
        return super().trait_table() | shape_traits(*layers) | traits

    def _moment_traits(self) -> dict[str, bool]:
        factored = [part for part in self.layers if isinstance(part.moments, FactoredMoments)]
        full = [part for part in self.layers if isinstance(part.moments, FullMoments)]
        return moment_traits(*(part.moments for part in self.layers if part.moments)) | {
            "layer-without-moments": any(not part.moments for part in self.layers),
            "adafactor-heads": any((part.heads or 1) > 1 for part in factored),
            "factor-out-of-range": _out_of_range(map(_scaled_factors, factored), self.dtype),
            "raw-gradient-out-of-range": _out_of_range(map(_raw_gradient, full), self.dtype),
        }


@dataclass(frozen=True, kw_only=True)
class DocumentLoss:
    """Each document's own loss: its weight times the sum or the mean over its labelled tokens.
    So many of its first tokens as `prompts` says have no label."""

    function: Literal["cross-entropy", "log-odds"] = "cross-entropy"
    reduction: Literal["sum", "mean"] = "sum"
    label_smoothing: float = 0.0
    prompts: tuple[int, ...] | None = None
    weights: tuple[float, ...] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class TransformerCase(_Sketching):
    """A causal language model with random weights, and next-token cross-entropy as its loss."""

    architecture: Architecture
    """GPT-2's layers have a bias, and Phi-3's have none."""
    blocks: int
    """How many."""
    heads: int
    """How many attention heads."""
    head_size: int
    """The model's width is `heads` times this."""
    hidden: int
    """The width inside the MLP."""
    vocabulary: int
    """Its size."""
    documents: tuple[tuple[int, ...], ...]
    """The tokens of each example."""
    seed: int
    """For the weights, and for the moments."""
    split_heads: bool = False
    """Splits the first layer of each block into `heads` blocks of rows."""
    per_token: bool = False
    """Whether each token that predicts another has a gradient of its own."""
    normalizer: Literal["adam", "adafactor"] | None = None
    """Whose moments the adapter draws, if any."""
    loss: DocumentLoss | None = None
    """With it, the loss is judged too. Without it, any cross-entropy will do."""

    @property
    def labels(self) -> list[list[int]]:
        prompts = (self.loss and self.loss.prompts) or [0] * len(self.documents)
        pairs = zip(self.documents, prompts, strict=True)
        return [[IGNORED_LABEL] * prompt + list(document[prompt:]) for document, prompt in pairs]

    def describe(self) -> str:
        model = f"{self.architecture} of width {self.heads * self.head_size}"
        lengths = [len(document) for document in self.documents]
        return (
            f"{model} with {counted(self.blocks, 'block')} on documents of lengths {lengths}, "
            f"{self.normalizer or 'no'} normalizer, {self._describe_projection()}"
        )

    def trait_table(self) -> dict[str, bool]:
        traits = {
            "phi3": self.architecture == "phi3",
            "several-blocks": self.blocks > 1,
            "several-examples": len(self.documents) > 1,
            "padded": len(set(map(len, self.documents))) > 1,
            "heads": self.split_heads,
            "per-token": self.per_token,
        }
        if self.normalizer:
            factored = self.normalizer == "adafactor"
            traits["adafactor"] = factored
            traits["adafactor-heads"] = factored and self.split_heads and self.heads > 1
        if loss := self.loss:
            traits |= {
                "judged-loss": True,
                "log-odds": loss.function == "log-odds",
                "mean-loss": loss.reduction == "mean",
                "label-smoothing": loss.label_smoothing > 0,
                "prompts": max(loss.prompts or [0]) > 1,
                "weighted-documents": loss.weights is not None,
            }
        return super().trait_table() | traits


def block_names(index: int, heads: int | None) -> list[str]:
    """How outputs and witnesses name a layer, or each of its heads."""
    return [f"l{index}.h{head}" for head in range(heads)] if heads else [f"l{index}"]


def projection_traits(projection: Projection | None) -> dict[str, bool]:
    sides = projection.sides if projection else None
    return {
        "projected": projection is not None,
        "flat": sides == "flat",
        "one-sided": sides in ("left", "right"),
        "normal-entries": projection is not None and projection.distribution == "normal",
        "seeded": projection is not None and projection.seed is not None,
    }


def _describe_part(part: Sketched) -> str:
    details = [
        None if part.storage == "plain" else part.storage,
        counted(part.heads, "head") if part.heads else None,
        part.moments.kind if part.moments else None,
    ]
    shown = ", ".join(filter(None, details))
    return part.layer.describe() + (f" ({shown})" if shown else "")


def _has_equal_axes(layer: Convolution) -> bool:
    """Whether channels and positions can be confused without a shape error."""
    sizes = {*layer.inputs.shape[1:], *layer.upstream.shape[1:]}
    return len(sizes) == 1 and sizes != {1} and layer.window.kernel == (1,)


def _out_of_range(arrays: Iterable[Array], dtype: str) -> bool:
    store = FORMATS[dtype]
    sizes = np.abs(np.concatenate([np.ones(1), *arrays]))
    # With room for the sums of a projection.
    return bool(sizes.max() > store.largest / 16 or sizes[sizes > 0].min() < store.smallest_normal)


def _scaled_factors(part: Sketched) -> Array:
    """Adafactor's two factors, and the inputs and upstream gradients times them."""
    assert isinstance(part.moments, FactoredMoments)
    row, col = part.moments.row + 1e-30, part.moments.col + 1e-30
    by_row, by_col = np.sqrt(row.mean() / row), 1 / np.sqrt(col)
    scaled = (by_row, by_col, part.layer.upstream * by_row, part.layer.inputs * by_col)
    return np.concatenate(scaled, axis=None)


def _raw_gradient(part: Sketched) -> Array:
    """Each position's gradient and each example's, before Adam divides them."""
    products = part.layer.upstream[..., :, None] * part.layer.inputs[..., None, :]
    return np.concatenate([products, products.sum(1)], axis=None)
