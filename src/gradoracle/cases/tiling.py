"""Cases of the tiling family. docs/operations/tiling.md has each operation's outputs.

Arrays of data start with the axes [ranks, microbatches]. One rank's one microbatch is a *pass*.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gradoracle.cases.arrays import Array, IntArray, Shape
from gradoracle.cases.case import Case, Scalar, counted
from gradoracle.cases.facts import Convention, Operation, UnderAutocast
from gradoracle.cases.network import Activation as Activation
from gradoracle.cases.network import Block as Block
from gradoracle.cases.network import Dense as Dense
from gradoracle.cases.network import Network, require_shape

Layout = Literal["contiguous", "transposed", "strided"]
Reduction = Literal["sum", "mean", "none"]

SPLITS = ("tokens", "sequence")
MANY_TILES = 8
LOSS_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "label_smoothing": (0.0, 0.0, 0.0, 0.0, 0.1, 0.5, 1.0),
    "softcap": (None, None, None, None, 2.0, 3.0, 30.0),
    "z_loss": (0.0, 0.0, 0.0, 0.0, 0.25, 0.1, 1e-4),
}
_SECOND_BACKWARD: dict[str, tuple[Scalar, ...]] = {"second_backward": (False, False, False, True)}
_FURTHER_FIELDS = _SECOND_BACKWARD | LOSS_OPTIONS | {"token_scaling": (False,) * 5 + (True,)}


@dataclass(frozen=True, eq=False, kw_only=True)
class TiledCase(Case):
    inputs: Array
    """[ranks, microbatches, batch, length, width], or without the batch axis."""
    blocks: tuple[Block, ...]
    """They follow each other."""
    upstream: Array
    """The gradient that arrives at the result of each pass."""
    tiles: int
    """T, the number of tiles to ask for."""
    layout: Layout = "contiguous"
    """How the tiled input, the labels and the mask are to be stored."""
    frozen_input: bool = False
    """Whether the input needs no gradient."""
    loss_scale: float = 1.0
    """s."""
    second_backward: bool = False
    """Each pass's graph is kept and differentiated again, which doubles every gradient."""

    def __post_init__(self) -> None:
        if self.inputs.ndim not in (4, 5) or not self.inputs.size:
            raise ValueError(f"inputs need 4 or 5 axes, none empty, not {self.inputs.shape}")
        if self.tiles < 1:
            raise ValueError(f"tiles must be at least 1, not {self.tiles}")
        if not 0 < self.loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive and finite, not {self.loss_scale}")

    def to_json(self) -> dict[str, Any]:
        """Without the extras that are off, so that readers who know none can still use it."""
        fields = super().to_json()
        off = [name for name in _FURTHER_FIELDS if not fields.get(name)]
        return {name: value for name, value in fields.items() if name not in off}

    @property
    def ranks(self) -> int:
        return len(self.inputs)

    @property
    def microbatches(self) -> int:
        return int(self.inputs.shape[1])

    @property
    def token_shape(self) -> Shape:
        """(batch, length) or (length,)."""
        return tuple(self.inputs.shape[2:-1])

    @property
    def tokens(self) -> int:
        """In one pass."""
        return math.prod(self.token_shape)

    @property
    def hidden_shape(self) -> Shape:
        """The shape of what leaves the last block."""
        return (*self.inputs.shape[:-1], self.network.hidden_width(self.inputs.shape[-1]))

    @property
    def network(self) -> Network:
        return Network(self.blocks, getattr(self, "head", None))

    def tile_of_token(self, split: object) -> IntArray:
        return tile_of_token(self.token_shape, self.tiles, split)

    def filled_tiles(self, split: object) -> int:
        return int(self.tile_of_token(split)[-1]) + 1

    def factors(self) -> dict[str, float]:
        return {
            "the number of ranks": self.ranks,
            "the number of microbatches": self.microbatches,
            "tile count": self.tiles,
            "the loss scale": self.loss_scale,
        }

    def trait_table(self) -> dict[str, bool]:
        length, tokens, tiles = self.token_shape[-1], self.tokens, self.tiles
        layers = [layer for block in self.blocks for layer in block.layers.values()]
        return {
            "several-tiles": tiles > 1,
            "many-tiles": min(tiles, tokens) > MANY_TILES,
            "over-256-tiles": min(tiles, tokens) > 256,
            "ragged-last-tile": length % -(-length // tiles) != 0,
            "empty-tile": self.filled_tiles("sequence") < tiles,
            "flat-ragged-last-tile": tokens % -(-tokens // tiles) != 0,
            "flat-empty-tile": self.filled_tiles("tokens") < tiles,
            "more-tiles-than-tokens": tiles > tokens,
            "several-positions": length > 1,
            "several-examples": tokens > length,
            "no-batch-axis": len(self.token_shape) == 1,
            "over-400-tokens": tokens > 400,
            "over-1000-tokens": tokens > 1000,
            "transposed-input": self.layout == "transposed",
            "strided-input": self.layout == "strided",
            "frozen-input": self.frozen_input,
            "frozen-weight": any(layer.frozen for layer in layers),
            "bias": any(layer.bias is not None for layer in layers),
            "accumulation": self.microbatches > 1,
            "loss-scale": self.loss_scale != 1,
            "second-backward": self.second_backward,
            "wide-layer": any(max(layer.weight.shape) > 8 for layer in layers),
        }

    def _describe_passes(self) -> list[str]:
        tokens = counted(self.tokens, "token")
        if self.tokens > self.token_shape[-1]:
            tokens += f" ({self.token_shape[0]} × {self.token_shape[1]})"
        parts = [f"{tokens} in {counted(self.tiles, 'tile')}", f"width {self.inputs.shape[-1]}"]
        if self.microbatches > 1:
            parts.append(f"{self.microbatches} microbatches")
        if self.loss_scale != 1:
            parts.append(f"loss scale {self.loss_scale:g}")
        return parts + ["backward twice"] * self.second_backward


@dataclass(frozen=True, eq=False, kw_only=True)
class MlpCase(TiledCase):
    """Each block is tiled. A pass's objective is Σ upstream ∘ output."""

    upstream_layout: Literal["contiguous", "transposed"] = "contiguous"
    """How `upstream` is to be stored."""
    dropout: float = 0.0
    """The probability with which each input of a block's `down` layer is dropped."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.blocks:
            raise ValueError("an MLP needs at least one block")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        require_shape("upstream", self.upstream, self.hidden_shape)

    def describe(self) -> str:
        parts = [*self._describe_passes(), counted(len(self.blocks), "block")]
        return ", ".join(parts + ([f"dropout {self.dropout:g}"] if self.dropout else []))

    def trait_table(self) -> dict[str, bool]:
        activations = {block.activation for block in self.blocks}
        widths = {len(block.down.weight) for block in self.blocks}
        return super().trait_table() | {
            "several-blocks": len(self.blocks) > 1,
            "relu": "relu" in activations,
            "smooth-activation": bool(activations - {"identity", "relu"}),
            "gated": any(block.gate for block in self.blocks),
            "residual": any(block.residual for block in self.blocks),
            "changes-width": widths != {self.inputs.shape[-1]},
            "transposed-upstream": self.upstream_layout == "transposed",
            "dropout": self.dropout > 0,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class LossCase(TiledCase):
    """Untiled blocks give h, and the head and its cross-entropy are tiled.

    A pass's objective is Σ upstream ∘ (loss + Σ other_term ∘ h).
    """

    head: Dense
    """It turns h into logits."""
    labels: IntArray
    """Shaped like `inputs`, without the width."""
    reduction: Reduction = "sum"
    """As for `torch.nn.functional.cross_entropy`."""
    ignore_index: int = -100
    """The label of a token that does not count."""
    mask: IntArray | None = None
    """0 where a token does not count, whatever its label."""
    class_weights: Array | None = None
    """[classes]."""
    other_term: Array | None = None
    """Shaped like h."""
    label_smoothing: float = 0.0
    """The share of the target that is spread over all classes, as in torch."""
    softcap: float | None = None
    """c, if each logit z first becomes c · tanh(z / c)."""
    z_loss: float = 0.0
    """The weight of each token's (log Σ exp z)², which takes no class weight."""
    token_scaling: bool = False
    """Each token's terms are multiplied by its label's probability, as by a constant."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, not {self.label_smoothing}")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"softcap must be positive and finite, not {self.softcap}")
        if not 0 <= self.z_loss < math.inf:
            raise ValueError(f"z_loss must be finite and at least 0, not {self.z_loss}")
        classes = self.head.width_after(self.hidden_shape[-1])
        per_token = self.inputs.shape[:-1]
        require_shape("labels", self.labels, per_token)
        require_shape("mask", self.mask, per_token)
        require_shape("class_weights", self.class_weights, (classes,))
        require_shape("other_term", self.other_term, self.hidden_shape)
        reduced = self.reduction != "none"
        require_shape("upstream", self.upstream, per_token[:2] if reduced else per_token)
        if self.other_term is not None and not reduced:
            raise ValueError("other_term is added to a reduced loss, so it needs sum or mean")
        used = self.labels[self.labels != self.ignore_index]
        if ((used < 0) | (used >= classes)).any():
            raise ValueError(f"labels must be from 0 to {classes - 1}, or {self.ignore_index}")

    @property
    def counts(self) -> NDArray[np.bool_]:
        """[ranks, microbatches, tokens]: whether each token is part of the loss."""
        kept = (self.labels != self.ignore_index) & (True if self.mask is None else self.mask != 0)
        return np.reshape(kept, (self.ranks, self.microbatches, -1))

    @property
    def scaled_upstream(self) -> bool:
        """Whether the gradient that reaches the loss is other than 1."""
        return bool((self.upstream * self.loss_scale != self.microbatches).any())

    def describe(self) -> str:
        parts = [*self._describe_passes(), counted(len(self.head.weight), "class", "classes")]
        loss = "per-token loss" if self.reduction == "none" else f"{self.reduction} loss"
        if self.other_term is not None:
            loss += " plus another term"
        if self.reduction != "none" and (self.upstream != 1).any():
            loss += f" × {self.upstream[self.upstream != 1][0]:.4g}"
        return ", ".join([*parts, loss, *self.describe_options()])

    def describe_options(self) -> list[str]:
        given = {name: getattr(self, name) for name in LOSS_OPTIONS}
        words = [f"{name.replace('_', ' ')} {value:g}" for name, value in given.items() if value]
        return words + ["token scaling"] * self.token_scaling

    def trait_table(self) -> dict[str, bool]:
        counts = self.counts
        # For each split, [tiles, passes]: how many tokens of the tile count.
        per_tile = [self._counted_per_tile(counts, split) for split in SPLITS]
        table = super().trait_table()
        unusual = self.scaled_upstream or table["flat-empty-tile"] or self.layout != "contiguous"
        return table | {
            # So that even a short run tries a ragged tile where no other fault can mask it.
            "only-ragged": table["flat-ragged-last-tile"] and not unusual,
            "bias": self.head.bias is not None,
            "frozen-weight": self.head.frozen,
            "earlier-block": bool(self.blocks),
            "many-classes": len(self.head.weight) > 64,
            "mean": self.reduction == "mean",
            "per-token-loss": self.reduction == "none",
            "ignored-label": bool((self.labels == self.ignore_index).any()),
            "ignored-class": self.ignore_index >= 0,
            "mask": self.mask is not None,
            "class-weights": self.class_weights is not None,
            "unequal-tiles": any((tiles != tiles[0]).any() for tiles in per_tile),
            "fully-masked-tile": not all(tiles.all() for tiles in per_tile),
            "fully-masked-pass": not counts.any(-1).all(),
            "scaled-upstream": self.scaled_upstream,
            "other-term": self.other_term is not None,
            "wide-layer": self.head.weight.shape[1] > 8,
            "label-smoothing": self.label_smoothing > 0,
            "softcap": self.softcap is not None,
            "z-loss": self.z_loss > 0,
            "token-scaling": self.token_scaling,
            # Pairs that a fused loss treats apart, so that even a short run tries them.
            "frozen-input-reduced": self.frozen_input and self.reduction != "none",
            "second-backward-scaled": self.second_backward
            and self.scaled_upstream
            and self.reduction != "none"
            and not self.frozen_input,
        }

    def _counted_per_tile(self, counts: NDArray[np.bool_], split: str) -> Array:
        tile = self.tile_of_token(split)
        passes = counts.reshape(-1, self.tokens)
        return np.stack([np.bincount(tile, kept) for kept in passes], axis=-1).astype(np.float64)


def tile_of_token(token_shape: Shape, tiles: int, split: object) -> IntArray:
    """Each token's tile, in row-major order. Tiles hold ⌈n / tiles⌉ positions while any are left.

    `tokens` cuts the flattened batch, and `sequence` cuts every example at the same places.

    >>> tile_of_token((2, 2), 3, "tokens"), tile_of_token((2, 2), 3, "sequence")
    (array([0, 0, 1, 1]), array([0, 1, 0, 1]))
    """
    tokens = math.prod(token_shape)
    cut = tokens if split == "tokens" else token_shape[-1]
    return np.arange(tokens, dtype=np.int64) % cut // -(-cut // tiles)


_SPLIT = {"split": Convention(SPLITS)}
_MEANS = {
    "mean": Convention(
        ("tokens", "filled-tiles", "all-tiles"),
        departures={
            "filled-tiles": "the mean is a mean of tile means, so unequal tiles change it",
            "all-tiles": "the mean is a mean of tile means, and an empty tile makes it NaN",
        },
    ),
    "mean_of_nothing": Convention(("nan", "zero")),
}
_AXES = {"input_axes": (3, 3, 2)}
_MLP_CHOICES = {**_AXES, "changes_width": (False, False, True), "block": ("any", "swiglu")}
_LOSS_CHOICES = {
    **_AXES,
    "reduction": ("sum", "mean", "mean", "sum", "none"),
    "mask": (False, False, True),
}
_FORMATS = {"combine": "cell"}
_EXTRAS = _SECOND_BACKWARD | {
    "block_edges": (False, False, True),
    "frozen_parts": (False, False, False, False, True),
}


def _mlp(name: str) -> Operation:
    return Operation(
        name=name,
        case_type=MlpCase,
        choices=_MLP_CHOICES,
        extras=_EXTRAS,
        conventions=_SPLIT,
        autocast=UnderAutocast(),
        formats=_FORMATS,
    )


def _loss(name: str) -> Operation:
    return Operation(
        name=name,
        case_type=LossCase,
        choices=_LOSS_CHOICES,
        extras=_EXTRAS | _FURTHER_FIELDS,
        conventions=_SPLIT | _MEANS,
        autocast=UnderAutocast(),
        formats=_FORMATS,
        orders={
            "sides-apart": "the softmax and the one-hot labels go through the head one by one",
            "smoothing-added-back": "the whole label is subtracted, and smoothing adds some back",
            "upstream-last": "gradients are stored before the upstream gradient multiplies them",
        },
    )


TILED_MLP = _mlp("tiled_mlp")
TILED_DROPOUT = _mlp("tiled_dropout")
TILED_MLP_STEP = _mlp("tiled_mlp_step")
TILED_LOSS = _loss("tiled_loss")
TILED_LOSS_STEP = _loss("tiled_loss_step")

OPERATIONS = (TILED_MLP, TILED_DROPOUT, TILED_MLP_STEP, TILED_LOSS, TILED_LOSS_STEP)
