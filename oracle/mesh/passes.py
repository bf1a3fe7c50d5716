"""Every pass of one training step on a mesh, and the gradient that they add up to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from gradoracle.cases import FORMATS, Array, Facts, IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.mesh_pieces import ParallelLossCase
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.oracle.mesh.routing import Router
from gradoracle.oracle.model.layers import weight_gradient
from gradoracle.oracle.model.losses import one_hot
from gradoracle.oracle.model.network import Backward, Terms, chain, linear, prefixed
from gradoracle.oracle.model.step import average_over_ranks
from gradoracle.oracle.model.training import Tensors
from gradoracle.oracle.model.units import lookup_terms, unit
from gradoracle.oracle.rounding import Rounding, cast, chained, exact, rounds_also, size_of, total
from gradoracle.oracle.rounding.orders import stored_divided
from gradoracle.oracle.tiling.tokens import Shares, token_terms

ALL = slice(None)
Way = Literal["forward", "backward"]
Link = Callable[[Way, int, Array], Array]
"""What arrives, from what is sent between a stage and the next. Only faults change it."""


@dataclass(frozen=True)
class _Targets:
    class_weights: Array | None
    label_smoothing: float
    softcap: float | None = None
    z_loss: float = 0.0
    token_scaling: bool = False


def token_losses(
    logits: Array,
    labels: IntArray,
    shares: Array,
    case: MeshStepsCase | ParallelLossCase,
    facts: Facts,
) -> tuple[Array, Array]:
    """Each token's cross-entropy times its share, and the gradient of that at the logits."""
    classes, smoothing = logits.shape[-1], case.label_smoothing
    if facts.conventions["smoothing"] == "other-classes":
        smoothing *= classes / max(classes - 1, 1)
    counts = labels != IGNORED_LABEL
    targets = _Targets(case.class_weights, smoothing)
    shares = shares * counts
    losses, pushed, pulled = token_terms(logits, labels * counts, targets, Shares(shares, shares))
    return losses, pushed - pulled


def summed_over_tokens(terms: Terms, name: str, ranks: int = 1) -> Array:
    """A parameter's gradient from terms [..., examples, tokens, width] that `ranks` share.

    Kernels for embeddings and norms may add one token at a time, in the role `combine`.
    """
    *batch, examples, tokens, _ = terms.upstream.shape
    upstream = terms.upstream.reshape(*batch, examples * tokens, -1)
    role = "combine" if "embedding" in name or "norm" in name else None
    if terms.inputs is None:
        gradient, size = total(upstream, -2, role), size_of(upstream).sum(-2)
    else:
        inputs = terms.inputs.reshape(*batch, examples * tokens, -1)
        gradient = weight_gradient(inputs, upstream, role)
        size = weight_gradient(size_of(inputs), size_of(upstream))
    return gradient if ranks == 1 else chained(gradient, size, ranks + 1, "partial")


def _over(stages: range, way: Way, link: Link, values: Array) -> Array:
    for stage in stages if way == "forward" else reversed(stages):
        values = link(way, stage, values)
    return values


def _back_over(
    stages: range, link: Link, back: Backward, upstream: Array
) -> tuple[Array, dict[str, Terms]]:
    return back(_over(stages, "backward", link, upstream))


class Passes:
    """Those of all replicas and microbatches, as leading axes of each array."""

    def __init__(
        self,
        case: MeshStepsCase,
        step: int,
        weights: Tensors,
        rounding: Rounding,
        facts: Facts,
        link: Link = lambda way, stage, values: values,
    ) -> None:
        self.case, self._facts = case, facts
        rounded = {name: FORMATS[case.dtype].round(values) for name, values in weights.items()}
        network = rounding.lift(case.network.with_weights(rounded))
        self.router = Router(case, step, facts)
        token_ids: Any = None if case.token_ids is None else case.token_ids[step]
        inputs: Any = None if case.inputs is None else rounding.lift(case.inputs[step])
        hidden = network.embedding.weight[token_ids] if network.embedding else inputs
        stages = [0, *(layers.stage for layers in network.blocks), case.stages - 1]
        crossed = [range(*pair) for pair in pairwise(stages)]
        backwards = []
        for index, layers in enumerate(network.blocks):
            hidden = _over(crossed[index], "forward", link, hidden)
            hidden, back = unit(
                layers, hidden, case.mesh.tensor, partial(self.router, index), facts.orders
            )
            backwards.append(partial(_back_over, crossed[index + 1], link, back))
        hidden = _over(crossed[-1], "forward", link, hidden)
        columns = case.mesh.tensor if network.split_vocabulary else 1
        self.logits, head_back = linear(network.output, hidden, columns=columns)
        self.losses, at_logits = self._loss(cast(self.logits, "loss"), step)
        """Of each token, with its share of its pass's loss."""
        at_logits = cast(at_logits * (case.loss_scale / case.passes_averaged), "store")
        upstream, head_terms = head_back(at_logits)
        upstream, terms = chain(backwards)(upstream)
        upstream = _over(crossed[0], "backward", link, upstream)
        self.uses = {name: [each] for name, each in terms.items()}
        """The terms of each parameter, for each place where it is used."""
        if network.embedding and not network.embedding.frozen:
            self.uses["embedding.weight"] = [lookup_terms(network.embedding, token_ids, upstream)]
        for name, each in prefixed("embedding." if network.tied else "head.", head_terms).items():
            self.uses.setdefault(name, []).append(each)

    @rounds_also("a division by the microbatches or the tokens, if it comes last")
    def gradient(
        self,
        name: str,
        replicas: slice | Sequence[int] = ALL,
        tokens: slice = ALL,
        uses: slice = ALL,
        shares: Array | None = None,
    ) -> Array:
        """The unscaled gradient: a sum over passes, averaged over replicas.

        Faults leave out replicas, tokens, or one use of a tied weight, or weigh the microbatches.
        """
        case, mesh = self.case, self.case.mesh
        apart = case.sequence_parallel and case.network.split_axis(name) is None
        ranks = mesh.sequence * (mesh.tensor if apart else 1)
        own = np.zeros((case.microbatches, 1, case.tokens, 1))
        own[:, :, tokens] = 1 if shares is None else shares[:, None, None, None]
        parts = []
        for terms in self.uses[name][uses]:
            terms = terms if (own == 1).all() else replace(terms, upstream=terms.upstream * own)
            parts.append(summed_over_tokens(terms, name, ranks)[replicas])
        every = np.concatenate(parts, 1)
        if "predivided" in self._facts.orders:
            # Only the range suffers, since the divisor is multiplied back.
            divisor = 2 * mesh.sequence * mesh.replicas
            every = stored_divided(every, divisor, "communicate", only_underflow=True)
        mean = average_over_ranks(every, "gradient", "communicate", case.microbatches)
        averaged = mesh.sequence if self._facts.conventions["over_sequence"] == "mean" else 1
        return cast(mean, "master") / (case.loss_scale * averaged)

    def is_in_range(self) -> bool:
        """Whether correct code is clear of overflow, even if it divides last."""
        sizes = [exact(self.logits)]
        late = self.case.passes_averaged * max(self.case.divisors.max(), 1)
        for name, uses in self.uses.items():
            for terms in uses:
                inputs = None if terms.inputs is None else size_of(terms.inputs)
                size = summed_over_tokens(Terms(size_of(terms.upstream), inputs), name)
                sizes.append(size.sum((0, 1)) * late)
        return all((np.abs(each) < FORMATS[self.case.dtype].largest / 2).all() for each in sizes)

    def _loss(self, logits: Array, step: int) -> tuple[Array, Array]:
        case, labels = self.case, self.case.labels[step]
        shares = case.loss_weight / case.divisors[step][..., None, None]
        if not case.linear_loss:
            return token_losses(logits, labels, shares, case, self._facts)
        slopes = np.ones_like(logits) * (one_hot(labels, logits.shape[-1]) * -shares[..., None])
        return (logits * slopes).sum(-1), slopes
