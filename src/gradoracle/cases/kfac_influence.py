"""Influence scores: one example's preconditioned gradient, multiplied by another's gradient."""

import math
from dataclasses import dataclass
from typing import Literal

from gradoracle.cases.arrays import Array, IntArray
from gradoracle.cases.case import Case, counted
from gradoracle.cases.kfac_layers import KroneckerLayer, describe_layers, kronecker_traits
from gradoracle.cases.layers import Linear

Approximation = Literal["ekfac", "kfac", "diagonal", "identity"]
Score = Literal["pairwise", "self", "self-measured"]
Calls = tuple[KroneckerLayer, ...]
"""The passes through one module within a forward pass."""


@dataclass(frozen=True, eq=False, kw_only=True)
class InfluenceCase(Case):
    """An example's loss is Σ ⟨output, upstream⟩ over all calls of all modules."""

    modules: tuple[Calls, ...]
    """Each module's calls, all of one shape. They hold the training examples, then the queries."""
    queries: int
    """How many of the examples are queries."""
    batch_size: int
    """Of every pass over the data."""
    measured: Array
    """For each example, its measurement as a multiple of its loss."""
    sampled: Array | None = None
    """The same for its loss under a sampled target. None asks for the empirical Fisher."""
    mask: IntArray | None = None
    """[examples, S], 0 at padding. It applies to each Linear that has S rows for an example."""
    approximation: Approximation = "ekfac"
    """Of the curvature."""
    damping: float | None = None
    """λ. None stands for a tenth of each module's mean eigenvalue."""
    factor_examples: int | None = None
    """A and G are taken from no more than so many training examples."""
    eigenvalue_examples: int | None = None
    """The same for Λ."""
    gradient_factor: float = 1.0
    """If not 1, the user's hook multiplies each example's gradient by it."""
    score: Score = "pairwise"
    """Whether each query's measurement meets each training loss, or each training loss meets
    itself or its own measurement."""
    per_module: bool = False
    """Whether the modules' scores are kept apart."""
    per_token: bool = False
    """Whether a pairwise score is split by the training example's rows."""
    summed_queries: bool = False
    """Whether the queries' gradients are added up first."""
    summed_examples: bool = False
    """Whether the training gradients are."""
    query_rank: int | None = None
    """Each preconditioned query gradient is cut to so many singular values."""

    def __post_init__(self) -> None:
        rows = [layer.inputs for layer in self.layers] + [self.measured, self.sampled, self.mask]
        if len({len(each) for each in rows if each is not None}) != 1:
            raise ValueError("all calls, multiples and the mask must hold the same examples")
        if any(len({call.describe() for call in calls}) != 1 for calls in self.modules):
            raise ValueError("a module needs at least one call, and all of one shape")
        if min(self.queries, self.examples, self.batch_size) < 1:
            raise ValueError("there must be a query, a training example and a batch size")

    @property
    def layers(self) -> tuple[KroneckerLayer, ...]:
        return tuple(call for calls in self.modules for call in calls)

    @property
    def examples(self) -> int:
        """N, the number of training examples."""
        return len(self.measured) - self.queries

    def is_masked(self, layer: KroneckerLayer) -> bool:
        rows = math.prod(layer.inputs.shape[1:-1])
        return self.mask is not None and isinstance(layer, Linear) and rows == self.mask.shape[1]

    def describe(self) -> str:
        layers = describe_layers(tuple(calls[0] for calls in self.modules))
        examples = counted(self.examples, "training example")
        return f"{layers}, {examples}, {self.approximation}, {self.score} scores"

    def trait_table(self) -> dict[str, bool]:
        limits = (self.factor_examples, self.eigenvalue_examples)
        return kronecker_traits(tuple(calls[0] for calls in self.modules)) | {
            **{name: self.approximation == name for name in ("kfac", "diagonal", "identity")},
            "several-examples": self.examples > 1,
            "several-batches": self.examples > self.batch_size,
            "short-last-batch": self.examples > self.batch_size
            and self.examples % self.batch_size > 0,
            "several-query-batches": self.queries > self.batch_size,
            "shared-module": any(len(calls) > 1 for calls in self.modules),
            "mask": self.mask is not None,
            "sampled-fisher": self.sampled is not None,
            "heuristic-damping": self.damping is None,
            "examples-left-out": any(limit and limit < self.examples for limit in limits),
            "gradient-hook": self.gradient_factor != 1,
            "self-score": self.score == "self",
            "measured-self-score": self.score == "self-measured",
            "per-module": self.per_module,
            "per-token": self.per_token,
            "summed-queries": self.summed_queries,
            "summed-examples": self.summed_examples,
            "low-rank-query": self.query_rank is not None,
        }

    def factors(self) -> dict[str, float]:
        return {"the number of examples": self.examples, "the batch size": self.batch_size}
