"""Steps of DP-SGD on a real network, with the noise off.

An example is a sequence, and its loss is the cross-entropy of its labelled tokens. The weights
stay as they are, so that each step's gradient is judged by itself.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.arrays import Array, IntArray
from gradoracle.cases.case import Case, counted
from gradoracle.cases.clipping import CLIP_PER_EXAMPLE, EPSILON
from gradoracle.cases.facts import Operation
from gradoracle.cases.network import Network, require_shape

Examples = tuple[int, ...]
"""Their numbers."""


@dataclass(frozen=True, kw_only=True)
class Adaptation:
    """After a step that left the share b of its examples unclipped, c ← c · exp(−rate · (b −
    quantile)), kept between `lowest` and `highest`."""

    rate: float
    quantile: float
    lowest: float
    highest: float


@dataclass(frozen=True, eq=False, kw_only=True)
class PrivateStepsCase(Case):
    network: Network
    """It has a head."""
    inputs: Array
    """[N, S, width]. The expected size of a step's batch, over all ranks, is N ÷ the steps."""
    labels: IntArray
    """[N, S]. A token with −100 does not count."""
    batches: tuple[tuple[Examples, ...], ...]
    """The numbers of the examples, by step and rank. As in Poisson sampling, sizes vary."""
    physical_batch_size: int | None = None
    """A larger batch goes through in nearly equal parts, the longer ones first."""
    reduction: Literal["sum", "mean"] = "sum"
    """A mean divides each example's loss by its count of labelled tokens, whatever their class
    weights, and a step's gradient by the expected batch size."""
    label_smoothing: float = 0.0
    """As for `torch.nn.functional.cross_entropy`."""
    class_weights: Array | None = None
    """Likewise."""
    loss_weight: float = 1.0
    """It multiplies each example's loss, before clipping."""
    limits: tuple[float, ...]
    """Of the first step: one for the whole model, or with `per_layer` one for each parameter."""
    per_layer: bool = False
    """Whether each parameter is clipped on its own."""
    limit_decay: float = 1.0
    """A scheduler multiplies the limits by it after each step."""
    adaptation: Adaptation | None = None
    """How a flat limit follows the examples' norms."""

    def __post_init__(self) -> None:
        if self.inputs.ndim != 3 or not self.inputs.size or self.network.head is None:
            raise ValueError("inputs need 3 axes, none empty, and the network needs a head")
        classes = self.network.head.width_after(self.network.hidden_width(self.inputs.shape[-1]))
        require_shape("labels", self.labels, self.inputs.shape[:-1])
        require_shape("class weights", self.class_weights, (classes,))
        if not np.isin(self.labels, [IGNORED_LABEL, *range(classes)]).all():
            raise ValueError(f"labels run from 0 to {classes - 1}, or are {IGNORED_LABEL}")
        if len(set(map(len, self.batches))) != 1 or not self.batches[0]:
            raise ValueError("each step needs one batch for each rank")
        if not {n for own in self._own_batches() for n in own} <= set(range(len(self.inputs))):
            raise ValueError(f"the examples' numbers run from 0 to {len(self.inputs) - 1}")
        if len(self.inputs) % len(self.batches):
            raise ValueError("the number of steps must divide the number of examples")
        if self.physical_batch_size is not None and self.physical_batch_size < 1:
            raise ValueError("physical_batch_size must be at least 1")
        if len(self.limits) != (len(self.network.trained) if self.per_layer else 1):
            raise ValueError("limits needs one entry, or with per_layer one for each parameter")
        if self.adaptation and (self.per_layer or not all(map(self.size_of, self.steps))):
            raise ValueError("an adaptive limit is flat, and needs an example in every step")

    @property
    def steps(self) -> range:
        return range(len(self.batches))

    @property
    def world_size(self) -> int:
        return len(self.batches[0])

    @property
    def expected_batch_size(self) -> int:
        return len(self.inputs) // len(self.batches)

    def size_of(self, step: int) -> int:
        return sum(map(len, self.batches[step]))

    def parts(self, batch: Examples) -> list[Examples]:
        """The physical batches of one rank's batch. An empty one still makes a pass."""
        count = math.ceil(len(batch) / (self.physical_batch_size or len(batch) or 1))
        return [tuple(part.tolist()) for part in np.array_split(np.array(batch, int), count or 1)]

    def describe(self) -> str:
        sizes = [list(map(len, step)) for step in self.batches]
        split = f" in parts of up to {self.physical_batch_size}" * bool(self.physical_batch_size)
        limits = ", ".join(f"{limit:.4g}" for limit in self.limits)
        return (
            f"{counted(len(self.network.blocks), 'block')} and a head, batches of sizes {sizes}"
            f"{split}, {self.reduction} over {counted(self.inputs.shape[1], 'token')}, "
            f"each example clipped to {limits}"
        )

    def trait_table(self) -> dict[str, bool]:
        own = self._own_batches()
        ignored = self.labels[[n for batch in own for n in batch]] == IGNORED_LABEL
        return {
            "several-steps": len(self.batches) > 1,
            "several-examples": max(map(len, own)) > 1,
            "empty-batch": not all(own),
            "unequal-ranks": any(len(set(map(len, step))) > 1 for step in self.batches),
            "physical-batches": any(len(self.parts(batch)) > 1 for batch in own),
            "hidden-layers": bool(self.network.blocks),
            "bias": any(layer.bias is not None for layer in self.network.layers.values()),
            "frozen-weight": any(layer.frozen for layer in self.network.layers.values()),
            "fewer-rows-than-ranks": any(
                len(each) < self.world_size for each in self.network.trained.values()
            ),
            "token-loss": self.inputs.shape[1] > 1,
            "mean-loss": self.reduction == "mean",
            "ignored-label": bool(ignored.any()),
            "mean-over-some-tokens": self.reduction == "mean"
            and bool((ignored.any(1) & ~ignored.all(1)).any()),
            "example-without-labels": bool(ignored.all(1).any()),
            "label-smoothing": self.label_smoothing > 0,
            "class-weights": self.class_weights is not None,
            "weighted-loss": self.loss_weight != 1,
            "per-layer": self.per_layer,
            "scheduled-limit": self.limit_decay != 1,
            "adaptive-limit": self.adaptation is not None,
        }

    def factors(self) -> dict[str, float]:
        return {
            "the number of ranks": self.world_size,
            "the expected batch size": self.expected_batch_size,
            "the number of tokens": self.inputs.shape[1],
            "the weight of the loss": self.loss_weight,
        }

    def _own_batches(self) -> list[Examples]:
        return [own for step in self.batches for own in step]


PRIVATE_STEPS = Operation(
    name="private_steps",
    case_type=PrivateStepsCase,
    choices={
        "batch_sizes": ("equal", "unequal", "unequal", "some-empty"),
        "split_batches": (False, True),
        "token_loss": (False, True, True),
        "loss_weight": (1.0, 1.0, 0.25, 2.0),
        "per_layer": (False, False, True),
        "limit_rule": ("fixed", "fixed", "fixed", "scheduled", "adaptive", "adaptive"),
    },
    conventions={"epsilon": EPSILON},
    formats={"communicate": "cell", "limit": "float32"},
    orders={"norm-by-gram": CLIP_PER_EXAMPLE.orders["norm-by-gram"]},
)

OPERATIONS = (PRIVATE_STEPS,)
