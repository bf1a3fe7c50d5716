"""The sharded pieces alone: one parallel layer, and a loss over a vocabulary that ranks share."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.arrays import Array, IntArray
from gradoracle.cases.case import Case, Scalar, counted
from gradoracle.cases.facts import Convention, Operation
from gradoracle.cases.mesh import Mesh, has_empty_shard, shard_of
from gradoracle.cases.mesh_network import Layer, Table, trained_of
from gradoracle.cases.network import Block, Dense, require_shape

FITS: tuple[Scalar, ...] = ("even", "even", "uneven", "uneven", "uneven", "empty")
"""How a size fits the ranks that share it: they divide it, they do not, or a rank gets nothing."""
LOSS_EXTRAS: dict[str, tuple[Scalar, ...]] = {
    "label_smoothing": (0.0, 0.0, 0.125, 0.3),
    "class_weights": (False, False, True),
}
SMOOTHING = Convention(
    ("all-classes", "other-classes"),
    {"other-classes": "smoothing by α gives α / (V − 1) to each wrong class, not α / V to all"},
)


@dataclass(frozen=True, eq=False, kw_only=True)
class MeshCase(Case):
    mesh: Mesh
    """It has the axes of the cell's mesh, perhaps in other sizes."""

    def __post_init__(self) -> None:
        if min(self.mesh.sizes.values()) < 1:
            raise ValueError("each axis of the mesh needs at least one rank")

    @property
    def world_size(self) -> int:
        return self.mesh.world_size

    @property
    def sequence_parallel(self) -> bool:
        """Whether, outside the split layers, each rank along `tensor` has only some tokens."""
        return bool(self.options.get("sequence_parallel"))

    def factors(self) -> dict[str, float]:
        sizes = {f"the size of the {axis} axis": size for axis, size in self.mesh.sizes.items()}
        several = sum(size > 1 for size in sizes.values()) > 1
        return sizes | ({"the number of ranks": self.world_size} if several else {})


@dataclass(frozen=True, eq=False, kw_only=True)
class ParallelLayerCase(MeshCase):
    style: Literal["column", "row", "block", "embedding"]
    """The ranks share a `Dense`'s outputs or inputs, a `Block`'s units, or a `Table`'s rows."""
    layer: Dense | Block | Table
    """Whole."""
    inputs: Array | None = None
    """[examples, tokens, width], unless the layer is an embedding."""
    token_ids: IntArray | None = None
    """[examples, tokens], for an embedding."""
    upstream: Array
    """The gradient at the output."""
    frozen_input: bool = False
    """Whether the input needs no gradient."""

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = {"block": Block, "embedding": Table}.get(self.style, Dense)
        if not isinstance(self.layer, kind) or self.upstream.ndim != 3:
            raise ValueError(f"the style {self.style} needs a {kind.__name__}, and 3 axes upstream")
        *tokens, width = self.upstream.shape
        if isinstance(self.layer, Table):
            require_token_ids(self.token_ids, tuple(tokens), len(self.layer.weight))
            require_shape("table", self.layer.weight, (len(self.layer.weight), width))
        elif self.inputs is None or list(self.inputs.shape[:-1]) != tokens:
            raise ValueError("the inputs must have the examples and tokens of `upstream`")
        elif self.layer.width_after(self.inputs.shape[-1]) != width:
            raise ValueError("`upstream` must have the width of the output")

    @property
    def layers(self) -> dict[str, Layer]:
        """`up`, `gate` and `down` of a block; otherwise the one `layer`."""
        return dict(self.layer.layers) if isinstance(self.layer, Block) else {"layer": self.layer}

    @property
    def trained(self) -> dict[str, Array]:
        return trained_of(self.layers)

    @property
    def has_input_gradient(self) -> bool:
        return self.inputs is not None and not self.frozen_input

    @property
    def shared_size(self) -> int:
        """Of the axis that the ranks share."""
        weight = self.layer.up.weight if isinstance(self.layer, Block) else self.layer.weight
        return int(weight.shape[self.style == "row"])

    def describe(self) -> str:
        examples, tokens, _ = self.upstream.shape
        what = f"{self.style}-parallel layer, {self.shared_size} over {self.mesh.tensor} ranks"
        return f"{what}, {counted(examples, 'example')} of {counted(tokens, 'token')}"

    def trait_table(self) -> dict[str, bool]:
        ranks, (examples, tokens, _) = self.mesh.tensor, self.upstream.shape
        layers = self.layers.values()
        return {
            **{style: self.style == style for style in ("row", "block", "embedding")},
            **fit_traits("width", [self.shared_size], ranks),
            **fit_traits("length", [tokens] * self.sequence_parallel, ranks),
            "split-width-of-one": ranks > 1 and self.shared_size == 1,
            "several-examples": examples > 1,
            "bias": any(name.endswith("bias") for name in self.trained),
            "gated": "gate" in self.layers,
            "frozen-weight": any(getattr(layer, "frozen", False) for layer in layers),
            "frozen-input": self.frozen_input,
            "padding-row": getattr(self.layer, "padding_row", None) is not None,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class ParallelLossCase(MeshCase):
    logits: Array
    """[tokens, classes]. The ranks along `tensor` share the classes."""
    labels: IntArray
    """[tokens]. A token with −100 does not count."""
    reduction: Literal["none", "sum", "mean"] = "none"
    """A mean divides by the sum of the labels' class weights."""
    upstream: Array
    """The gradient at the loss: [tokens], or one number if it is reduced."""
    label_smoothing: float = 0.0
    """The α of the targets."""
    class_weights: Array | None = None
    """[classes]."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logits.ndim != 2 or not self.logits.size:
            raise ValueError(f"logits need 2 axes, none empty, not {self.logits.shape}")
        tokens, classes = self.logits.shape
        require_shape("labels", self.labels, (tokens,))
        require_shape("upstream", self.upstream, (tokens,) if self.reduction == "none" else ())
        require_loss(self.labels, classes, self.label_smoothing, self.class_weights)

    def describe(self) -> str:
        tokens, classes = self.logits.shape
        shared = f"{classes} classes over {self.mesh.tensor} ranks"
        return f"{counted(tokens, 'token')}, {shared}, reduction {self.reduction}"

    def trait_table(self) -> dict[str, bool]:
        ranks, classes = self.mesh.tensor, self.logits.shape[1]
        counted_labels = self.labels[self.labels != IGNORED_LABEL]
        return {
            **fit_traits("vocabulary", [classes], ranks),
            **loss_traits(self.labels, self.label_smoothing, self.class_weights),
            "sum": self.reduction == "sum",
            "mean": self.reduction == "mean",
            "several-tokens": len(self.labels) > 1,
            "label-beyond-first-shard": bool(
                (counted_labels >= shard_of(classes, ranks, 0).stop).any()
            ),
            "large-logits": bool(np.abs(self.logits).max() > 32),
        }


def require_token_ids(token_ids: IntArray | None, shape: tuple[int, ...], rows: int) -> None:
    if token_ids is None or not np.isin(token_ids, range(rows)).all():
        raise ValueError(f"an embedding needs token_ids from 0 to {rows - 1}")
    require_shape("token_ids", token_ids, shape)


def require_loss(labels: IntArray, classes: int, smoothing: float, weights: Array | None) -> None:
    counted_labels = labels[labels != IGNORED_LABEL]
    if not counted_labels.size or not np.isin(counted_labels, range(classes)).all():
        raise ValueError(f"a loss needs a label, and labels run from 0 to {classes - 1}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}")
    require_shape("class_weights", weights, (classes,))
    if weights is not None and not (weights > 0).all():
        raise ValueError("class_weights must be above 0")


def label_weights(labels: IntArray, class_weights: Array | None) -> Array:
    """How much each token counts in a mean."""
    counts = labels != IGNORED_LABEL
    return np.where(counts, 1.0 if class_weights is None else class_weights[labels * counts], 0)


def fit_traits(what: str, sizes: list[int], ranks: int) -> dict[str, bool]:
    return {
        f"uneven-{what}": any(size % ranks for size in sizes),
        f"empty-{what}-shard": any(has_empty_shard(size, ranks) for size in sizes),
    }


def loss_traits(labels: IntArray, smoothing: float, weights: Array | None) -> dict[str, bool]:
    return {
        "ignored-label": bool((labels == IGNORED_LABEL).any()),
        "label-smoothing": smoothing > 0,
        "class-weights": weights is not None,
    }


PARALLEL_LAYER = Operation(
    name="parallel_layer",
    case_type=ParallelLayerCase,
    choices={
        "style": ("column", "row", "block", "block", "embedding"),
        "widths": FITS,
        "lengths": FITS,
        "bias": (False, True),
    },
    extras={"frozen": (False, False, False, True), "padding_row": (False, True)},
    formats={"partial": "cell", "combine": "cell"},
)
PARALLEL_LOSS = Operation(
    name="parallel_loss",
    case_type=ParallelLossCase,
    choices={
        "vocabulary": FITS,
        "reduction": ("none", "sum", "mean"),
        "ignored_labels": (False, True),
    },
    extras=LOSS_EXTRAS,
    conventions={"smoothing": SMOOTHING},
    formats={"loss": "cell"},
    orders={"shift-restored": "the largest logit is added to log Σ exp, and the label's taken off"},
)

OPERATIONS = (PARALLEL_LAYER, PARALLEL_LOSS)
