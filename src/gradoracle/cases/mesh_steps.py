"""Training steps of a network that is laid out over a mesh, shared by clipping and accumulation.

However it is laid out, the step is that of the whole network on all of the data. A *replica* is
the set of ranks that share one batch. The optimizer is plain SGD.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from gradoracle.cases.arrays import Array, IntArray
from gradoracle.cases.case import counted
from gradoracle.cases.clipping import EPSILON
from gradoracle.cases.facts import Convention, Operation
from gradoracle.cases.mesh import shard_of
from gradoracle.cases.mesh_network import Experts, MeshNetwork
from gradoracle.cases.mesh_pieces import (
    FITS,
    LOSS_EXTRAS,
    SMOOTHING,
    MeshCase,
    label_weights,
    require_loss,
    require_token_ids,
)
from gradoracle.cases.mesh_traits import step_traits
from gradoracle.cases.network import require_shape
from gradoracle.cases.training import STEP_FORMATS

Schedule = Literal[
    "gpipe",
    "1f1b",
    "interleaved-1f1b",
    "looped-bfs",
    "interleaved-zero-bubble",
    "zbv",
    "dualpipe-v",
]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
ONE_STAGE_EACH = ("gpipe", "1f1b")
V_SCHEDULES = ("zbv", "dualpipe-v")
"""Rank r has the stages r and n − 1 − r. The others deal stages to ranks in turn."""


class Work(IntEnum):
    """What a pipeline schedule does on a stage, for the witness `work`."""

    FORWARD = 0
    WHOLE_BACKWARD = 1
    INPUT_PASS = 2
    """The first half of a split backward. The `WEIGHT_PASS` is deferred."""
    WEIGHT_PASS = 3
    DIVISION = 4


@dataclass(frozen=True, kw_only=True)
class Overflow:
    """In one step, what one rank's passes add to its part of one gradient is infinite."""

    step: int
    rank: int
    """Its peers along `tensor` have the same, unless the parameter is split."""
    parameter: str


@dataclass(frozen=True, eq=False, kw_only=True)
class MeshStepsCase(MeshCase):
    network: MeshNetwork
    """With the weights before the first step."""
    inputs: Array | None = None
    """[steps, replicas, microbatches, examples, tokens, width], unless there is an embedding."""
    token_ids: IntArray | None = None
    """In the shape of `labels`, for an embedding."""
    labels: IntArray
    """[steps, replicas, microbatches, examples, tokens]. A token with −100 does not count."""
    reduction: Literal["mean", "token-mean", "sum"] = "mean"
    """The mean of the passes' means; the mean over all tokens of the step; or the sum over a
    replica's tokens, averaged over replicas."""
    linear_loss: bool = False
    """Whether a token's loss is minus its label's logit, which can be exact, not cross-entropy."""
    label_smoothing: float = 0.0
    """The α of the targets."""
    class_weights: Array | None = None
    """[classes]. A mean divides by the sum of the labels' weights."""
    loss_weight: float = 1.0
    """It multiplies the loss of each pass."""
    loss_scale: float = 1.0
    """It does not grow, and no output carries it."""
    overflow: Overflow | None = None
    """Every rank must skip its step."""
    schedule: Schedule = "gpipe"
    """Of the pipeline. It decides which stages a rank has: see `stages_of`."""
    stages: int = 1
    """Of the pipeline, with the virtual ones."""
    calls: int = 1
    """A step's microbatches go through the schedule in this many calls, with no zeroing between."""
    learning_rate: float = 1.0
    """Of the parameters outside `second_group`."""
    second_group: tuple[str, ...] = ()
    """The parameters that train at half the rate."""
    clip: Literal["norm", "value", "none"] = "none"
    """How the unscaled gradient is clipped."""
    limit: float = 1.0
    """Of the norm, or of each element."""
    norm_type: float = 2.0
    """The p of the norm."""
    first_norm: float = 1.0
    """About the first step's norm. It serves the traits alone."""
    idle_expert: bool = False
    """Whether an expert gets no token in the first step. It serves the traits alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        shape, network = self.labels.shape, self.network
        if len(shape) != 5 or not self.labels.size or shape[1] != self.mesh.replicas:
            raise ValueError(f"labels need 5 axes and {self.mesh.replicas} replicas, not {shape}")
        if network.embedding:
            require_token_ids(self.token_ids, shape, network.classes)
        elif self.inputs is None:
            raise ValueError("a network without an embedding needs inputs")
        require_shape("inputs", self.inputs, (*shape, network.width))
        require_loss(self.labels, network.classes, self.label_smoothing, self.class_weights)
        if not (self.divisors > 0).all():
            raise ValueError("each mean needs a label")
        if not 1 <= self.loss_scale < math.inf or not self.norm_type >= 1:
            raise ValueError("loss_scale must be finite, and it and norm_type at least 1")
        if not self.trained or not set(self.second_group) < set(self.trained):
            raise ValueError("each of the two groups must consist of trained parameters")
        self._require_layout()
        if self.overflow and self.overflow.rank not in self.holders.get(
            self.overflow.parameter, ()
        ):
            raise ValueError("the rank that overflows must hold the parameter")

    def _require_layout(self) -> None:
        each, rest = divmod(self.stages, self.mesh.pipeline)
        fixed = dict.fromkeys(ONE_STAGE_EACH, 1) | dict.fromkeys(V_SCHEDULES, 2)
        if rest or each < 1 or each != fixed.get(self.schedule, each):
            ranks = counted(self.mesh.pipeline, "rank")
            raise ValueError(f"{self.schedule} cannot lay {self.stages} stages over {ranks}")
        stages = [unit.stage for unit in self.network.blocks]
        ends = {self.stages - 1, *[0] * bool(self.network.embedding)}
        if stages != sorted(stages) or {*stages, *ends} != set(range(self.stages)):
            raise ValueError("the blocks must follow the stages' order, and leave no stage empty")
        if self.calls < 1 or self.microbatches % self.calls:
            raise ValueError(f"{self.calls} calls cannot share {self.microbatches} microbatches")
        for unit in self.network.blocks:
            if isinstance(unit.body, Experts) and len(unit.body.experts) % self.mesh.expert:
                raise ValueError("the ranks along `expert` must hold equally many experts")

    @property
    def trained(self) -> dict[str, Array]:
        return self.network.trained

    @property
    def steps(self) -> int:
        return len(self.labels)

    @property
    def microbatches(self) -> int:
        return int(self.labels.shape[2])

    @property
    def tokens(self) -> int:
        """Of one example."""
        return int(self.labels.shape[4])

    @cached_property
    def divisors(self) -> Array:
        """[steps, replicas, microbatches]: what the sum of a pass's token losses is divided by."""
        own: Array = label_weights(self.labels, self.class_weights).sum((3, 4))
        if self.reduction == "token-mean":
            return np.broadcast_to(own.mean((1, 2), keepdims=True), own.shape)
        return own if self.reduction == "mean" else np.ones(own.shape)

    @property
    def passes_averaged(self) -> int:
        """What the sum of a replica's pass losses is divided by."""
        return 1 if self.reduction == "sum" else self.microbatches

    def rate_of(self, name: str) -> float:
        return self.learning_rate / (2 if name in self.second_group else 1)

    def overflows(self, step: int, rank: int, name: str) -> bool:
        overflow = self.overflow
        if overflow is None or (overflow.step, overflow.parameter) != (step, name):
            return False
        alike = ("tensor",) if self.network.split_axis(name) is None else ()
        return rank in self.mesh.peers(overflow.rank, *alike)

    def tokens_of(self, rank: int) -> slice:
        """Its part of each example, along `sequence`."""
        return shard_of(self.tokens, self.mesh.sequence, self.mesh.place(rank)["sequence"])

    def stages_of(self, rank: int) -> list[int]:
        index = self.mesh.place(rank)["pipeline"]
        if self.schedule in V_SCHEDULES:
            return [index, self.stages - 1 - index]
        return list(range(index, self.stages, self.mesh.pipeline))

    def stages_with(self, name: str) -> set[int]:
        """Those that use a layer or a parameter."""
        if unit := self.network.unit_of(name):
            return {unit.stage}
        last = self.stages - 1
        return {last} if name.startswith("head") else {0, last * self.network.tied}

    def expert_rank_of(self, name: str) -> int | None:
        """The index along `expert` of the ranks that hold a parameter; None if all do."""
        unit, part = self.network.unit_of(name), name.split(".")[1]
        if not (unit and isinstance(unit.body, Experts) and part.startswith("expert")):
            return None
        return int(part.removeprefix("expert")) * self.mesh.expert // len(unit.body.experts)

    def held_by(self, rank: int) -> list[str]:
        """The trained parameters that a rank holds, whole or as a shard."""
        stages, own = set(self.stages_of(rank)), (None, self.mesh.place(rank)["expert"])
        return [
            name
            for name in self.trained
            if self.stages_with(name) & stages and self.expert_rank_of(name) in own
        ]

    @cached_property
    def holders(self) -> dict[str, list[int]]:
        """The ranks that hold each trained parameter."""
        held = list(map(self.held_by, range(self.world_size)))
        return {name: [r for r, own in enumerate(held) if name in own] for name in self.trained}

    def describe(self) -> str:
        sizes = [f"{axis} {size}" for axis, size in self.mesh.sizes.items() if size > 1]
        batches = counted(self.microbatches, "microbatch", "microbatches")
        parts = [
            " × ".join(sizes) or "1 rank",
            f"{counted(self.steps, 'step')} of {batches}",
            f"{counted(len(self.network.blocks), 'block')} and {self.network.classes} classes",
        ]
        if self.stages > 1:
            parts.append(f"{self.stages} stages under {self.schedule}")
        if self.clip != "none":
            what = f"{self.norm_type:g}-norm" if self.clip == "norm" else "values"
            parts.append(f"{what} clipped to {self.limit:.4g}")
        return ", ".join(parts)

    def trait_table(self) -> dict[str, bool]:
        return step_traits(self) | {name: self.schedule == name for name in SCHEDULES[1:]}

    def factors(self) -> dict[str, float]:
        return super().factors() | {
            "the number of microbatches": self.microbatches,
            "the loss scale": self.loss_scale,
        }


MESH_STEPS = Operation(
    name="mesh_steps",
    case_type=MeshStepsCase,
    choices={
        "widths": FITS,
        "lengths": FITS,
        "vocabulary": FITS,
        "heads": FITS,
        "replicated_blocks": (False, True),
        "bias": (False, True),
        "schedule": SCHEDULES,
        "microbatches": ("multiple", "more", "fewer"),
        "reduction": ("mean", "token-mean", "sum"),
        "top_k": (1, 1, 2, 2, 3),
        "routing_weights": ("softmax", "renormalized", "renormalized-from-two"),
        "several_steps": (False, True),
        "norm_type": (2.0, 2.0, 1.0, 3.0, math.inf),
    },
    extras={
        "embedding": (False, True),
        "tied": (False, True),
        "padding_row": (False, False, True),
        "split_vocabulary": (False, True, True),
        "norm": (False, True),
        "attention": (False, True),
        "grouped_heads": (False, True),
        "experts": (False, True),
        **LOSS_EXTRAS,
        "linear_loss": (False, False, False, True),
        "frozen": (False, False, False, True),
        "frozen_norm": (False, False, False, True),
        "calls": (1, 1, 1, 2),
        "loss_scale": (1.0, 8.0, 128.0),
        "overflow": (False, False, True),
        "several_groups": (False, True),
        "by_value": (False, False, False, False, True),
    },
    conventions={
        "epsilon": EPSILON,
        "over_sequence": Convention(
            ("sum", "mean"), {"mean": "gradients are averaged over the ranks along `sequence`"}
        ),
        "smoothing": SMOOTHING,
        "reported_loss": Convention(("passes", "objective")),
    },
    formats={
        **STEP_FORMATS,
        **dict.fromkeys(("partial", "combine", "master"), "cell"),
        "loss": "wide",
    },
    orders={
        "hidden-master-weights": "the weights that are read are rounded copies of wider ones",
        "flash-attention": "attention's backward pass starts from its output and log Σ exp",
        "parts-clipped": "a gradient that is still a sum over ranks is clipped part by part",
        "predivided": "a gradient is sent divided by up to twice the ranks of a sequence",
    },
)

OPERATIONS = (MESH_STEPS,)
