"""What a rank keeps of an audited step. It is plain data, and holds no input or weight."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gradoracle.cases import Array

Sketches = dict[str, Array]
"""For each parameter, a short random projection of its tensor. Projections add as tensors do."""


class Unjudgeable(Exception):
    """The audit cannot follow what the script does. The message says why, and what to do."""


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The gradient of some parameters at one moment."""

    sketches: Sketches
    norms: dict[str, tuple[float, float, float]]
    """The exact 1-, 2- and ∞-norm of each."""
    dtype: str
    """The least precise among them."""
    offsets: dict[str, int] = field(default_factory=dict)
    """For a tensor of which this rank holds only a shard, where that begins."""


@dataclass(frozen=True, kw_only=True)
class Piece:
    """One loss term in one microbatch, and the exact weight with which it enters backward."""

    kind: str
    """The loss function, or the last operation of a hand-written loss."""
    term: int
    """Tells apart the terms of one kind within a backward pass."""
    statement: str
    """The text of the script's line that computed it."""
    where: str
    counts: tuple[float, ...]
    """How many targets it has. Any further entries are other fair ways to count them."""
    weight: float
    """The mean factor on one target's loss."""
    share: float
    """The factor on the number that the targets were reduced to."""
    coefficients: tuple[float, ...] = ()
    """Factors that may be meant as part of the term, such as the 0.01 of an auxiliary loss."""
    divisors: tuple[float, ...] = ()
    """Numbers by which only this term was divided. They too may be meant as part of it."""
    outer: tuple[float, ...] = ()
    """Those of both kinds that came after the targets were reduced, as factors."""
    multipliers: tuple[float, ...] = ()
    """The factors on a term that has a backward pass to itself."""
    is_negated: bool = False
    roundoff: float = 0.0
    """How far rounding may have moved the factors."""
    spread: float = 1.0
    """The largest factor on a target over the smallest."""
    positions: int = 0
    """Targets and ignored positions together."""
    sequences: int = 0
    standard: bool = False
    """Whether it is a usual loss, which is a mean and takes no coefficient when alone."""
    per_target: bool = True
    """False for a statistic of the batch, such as the balance of a router."""
    uses_data: bool = True
    loss_scale: float = 1.0
    hides_divisor: bool = False
    """Whether a coefficient is a quotient, and so may already allow for the microbatches."""


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Something that is wrong, in the words of a report."""

    signature: str
    """`check: diagnosis`. docs/audit.md lists them all, and they do not change."""
    title: str
    rows: tuple[tuple[str, str], ...] = ()
    looks_like: str | None = None
    where: str | None = None
    layer: str | None = None
    ratio: float | None = None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One backward pass against its float64 twin."""

    errors: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each parameter in order of use, its error and allowance, relative to its gradient."""
    factor: float = 1.0
    """Not 1 if the whole gradient is the twin's times this, as after a hook on the loss."""
    factor_allowance: float = 0.0
    allowances: dict[str, float] = field(default_factory=dict)
    """The norm by which each parameter's gradient may differ from the twin's."""
    faults: tuple[Fault, ...] = ()
    unjudged: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Crossing:
    """Sketches of an activation at the edge of a pipeline stage, and of its gradient."""

    value: Array
    gradient: Array


@dataclass(frozen=True, kw_only=True)
class Backward:
    """One backward pass: as a rule, one microbatch."""

    number: int
    statement: str
    """The text of the script's line that started it."""
    where: str
    sketches: Sketches
    """What it handed to each parameter, before any accumulation or reduction."""
    dtype: str
    """The least precise format of those gradients."""
    precision: str
    """The least precise format of the forward pass."""
    pieces: tuple[Piece, ...]
    comparison: Comparison
    cuts: dict[str, str]
    """Parameters that reach the loss along a path that autograd cannot follow, and where."""
    exports: dict[str, str] = field(default_factory=dict)
    """Parameters on which a value depends that left torch, as for NumPy, and where."""
    constant_terms: tuple[str, ...] = ()
    """Where a value that depends on parameters was added to the loss as a constant."""
    slips: tuple[str, ...] = ()
    """Where one of several paths to a parameter is cut, in a way that does not look meant."""
    forgotten: tuple[str, ...] = ()
    """Where earlier microbatches had this pass's loss computed, and never differentiated."""
    accumulates: bool = True
    """False for `autograd.grad`, whose result the script may or may not give to the optimizer."""
    shared_with: tuple[int, ...] = ()
    """The ranks of its tensor-parallel group. They all have this same record."""
    takes: tuple[Crossing, ...] = ()
    """On a rank that sends or receives, the inputs to which it gave a gradient."""
    gives: tuple[Crossing, ...] = ()
    """There, the outputs for which it was handed one."""
    has_loss: bool = True
    """Whether it started from a single number."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Clip:
    """A call that clips gradients."""

    kind: Literal["norm", "value"]
    where: str
    after_backwards: int
    """How many backward passes of the run came before it."""
    names: tuple[str, ...]
    """The parameters that it was given, with or without a gradient."""
    before: Snapshot
    after: Snapshot
    limit: float
    norm_type: float = 2.0
    expected: Snapshot | None = None
    """For clipping by value, what the oracle makes of the same gradient."""


@dataclass(frozen=True, kw_only=True)
class Edit:
    """A write to a gradient, by the script or a library."""

    where: str
    after_backwards: int
    clears: bool


@dataclass(frozen=True, kw_only=True)
class Update:
    """An optimizer's update against its formula."""

    formula: str = ""
    ratio: float = 0.0
    faults: tuple[Fault, ...] = ()
    unjudged: str | None = None
    intended: float = 0.0
    """For 16-bit weights, the sum of the sizes of all moves, at the full learning rate."""
    rounded_away: float = 0.0
    """The part of that sum from weights that then stay where they were."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step of one optimizer, on one rank."""

    optimizer: int
    optimizer_name: str
    number: int
    where: str
    sizes: dict[str, int]
    """The optimizer's trainable parameters, and their numbers of elements."""
    backwards: tuple[Backward, ...]
    """All that reached those parameters since its last step."""
    spent: frozenset[int] = frozenset()
    """The numbers of those that served an earlier step of another optimizer."""
    clips: tuple[Clip, ...] = ()
    edits: tuple[Edit, ...] = ()
    reads_gradient: bool = False
    """Whether the script computed with the whole gradient, as it must to clip it by hand."""
    gradient: Snapshot | None
    """As the optimizer got it. None if a loss scaler skipped the step."""
    hidden_clip_limit: float = 0.0
    """The limit of a library that clips where the gradient cannot be read first."""
    loss_scale: float = 1.0
    """By which a library says that it has divided the gradient."""
    reduction_dtype: str = "float64"
    weights: Snapshot | None = None
    """After the update."""
    updates: tuple[Update, ...] = ()
    faults: tuple[Fault, ...] = ()
    """Those in how the optimizer is set up."""
    notes: tuple[str, ...] = ()
    reference: Sketches | None = None
    """The float64 gradient of the user's own statement of the step's loss."""
    stack: tuple[str, ...] = ()
    """The libraries through which the step was called, and traits such as `zero0`."""
    repeats: bool = False
    """Whether its backward passes are those of a lower rank of the same replica."""


@dataclass(frozen=True, kw_only=True)
class RankRecord:
    steps: tuple[Step, ...]
    device: str = "cpu"
    stopped_by: str | None = None
    """Why the audit could not go on."""
    notes: tuple[str, ...] = ()


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
