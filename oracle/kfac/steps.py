"""What a K-FAC preconditioner holds and returns at each step of a program."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.kfac_layers import KroneckerLayer
from gradoracle.cases.kfac_steps import KfacStepsCase, Pass, Step
from gradoracle.cases.layers import Convolution
from gradoracle.oracle import kfac
from gradoracle.oracle.expected import Expected, Outputs, Within
from gradoracle.oracle.model.layers import as_rows, layer_gradients, with_bias_column
from gradoracle.oracle.model.step import average_over_ranks
from gradoracle.oracle.rounding import Rounding, cast, chained, map_arrays
from gradoracle.oracle.rounding.linalg import one_triangle
from gradoracle.oracle.rounding.orders import either, terms_rounded
from gradoracle.oracle.stages import stage, unless_singular, witnessed

Scaled = tuple[Pass, float]
"""A pass with its own step's loss scale. It may wait for an update in a later step."""

Updates = Mapping[str, list[list[Scaled]]]
"""For `A` and for `G`: the passes that make up each update of the running average in one step."""

Solver = Callable[[Array, float], Array]
"""From a gradient and the current damping to the preconditioned gradient."""


def expect_steps(case: KfacStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    hyper = case.hyperparameters
    updates = list(updates_of(case, facts))
    history = factor_history(case, updates, rounding, facts)
    outputs: dict[str, Expected] = {}
    held: dict[tuple[str, int], Array] = {}
    solvers: dict[int, Solver] = {}

    def decompose_all(number: int) -> None:
        for i in case.treated:
            solvers[i] = _solver(case, held["A", i], held["G", i], hyper.damping.at(number), facts)

    for number, (step, factors) in enumerate(zip(case.steps, history, strict=True)):
        if step.resume == "decompose":
            decompose_all(number)
        for (side, i), factor in factors.items():
            name = f"{side}/step{number}/l{i}"
            before = witnessed(facts, f"{side}/step{number - 1}/l{i}", factor)
            outputs[name] = factor if updates[number][side] or before is None else Within(before)
            held[side, i] = stage(facts, name, factor, rounding, case.factor_dtype or case.dtype)
        if hyper.inverse_interval.is_due(number):
            decompose_all(number)

        plain = {}
        for i, layer in enumerate(case.layers):
            name = f"plain/step{number}/l{i}"
            outputs[name] = own = _plain_gradient(layer, step, rounding)
            plain[i] = stage(facts, name, own, rounding)
        solved = {i: solve(plain[i], hyper.damping.at(number)) for i, solve in solvers.items()}
        lr, limit = hyper.lr.at(number), hyper.kl_clip.at(number)
        scale = kfac.kl_scale([plain[i] for i in solved], [*solved.values()], lr, limit)
        for i in plain:
            result = solved[i] * scale if i in solved else plain[i]
            outputs[f"grad/step{number}/l{i}"] = unless_singular(result)
    return outputs


def updates_of(case: KfacStepsCase, facts: Facts) -> Iterator[Updates]:
    """One update in each step that is due, from all of its passes since the last reset."""
    unpaired = facts.conventions["unpaired_forward"]
    if unpaired == "microbatch" and {"unpaired-forward", "update-in-hook"} <= case.traits:
        yield from updates_by_count(case)
        return
    counted = unpaired != "ignored"
    for number, step in enumerate(case.steps):
        if case.hyperparameters.factor_interval.is_due(number):
            forwards = step.kept("train", "forward") if counted else step.kept("train")
            passes = {"A": forwards, "G": step.kept("train")}
            yield {side: [[(one, step.loss_scale) for one in passes[side]]] for side in "AG"}
        else:
            yield {"A": [], "G": []}


def updates_by_count(case: KfacStepsCase) -> Iterator[Updates]:
    """An update whenever the step's forward passes number a multiple of the microbatches."""
    waiting: dict[str, list[Scaled]] = {"A": [], "G": []}
    for number, step in enumerate(case.steps):
        updates: dict[str, list[list[Scaled]]] = {"A": [], "G": []}
        due = case.hyperparameters.factor_interval.is_due(number)
        sides = {"train": "AAG" if step.checkpointed else "AG", "forward": "A"} if due else {}
        forwards = 0
        for one in (Pass("reset"),) * bool(step.resume) + step.passes:
            if one.action == "reset":
                waiting = {"A": [], "G": []}
            for side in sides.get(one.action, ""):
                forwards += side == "A"
                waiting[side].append((one, step.loss_scale))
                if forwards % case.microbatches == 0:
                    updates[side].append(waiting[side])
                    waiting[side] = []
        yield updates


def factor_history(
    case: KfacStepsCase, updates: list[Updates], rounding: Rounding, facts: Facts
) -> Iterator[dict[tuple[str, int], Array]]:
    """Each factor after each step, by its side and its layer."""
    role = case.factor_dtype or case.dtype
    sources = {
        (side, i): source
        for i, layer in case.treated.items()
        for side, source in zip("AG", _sources(layer, facts), strict=True)
    }
    factors: dict[tuple[str, int], Array] = {}
    for number, step in enumerate(case.steps):
        decay = case.hyperparameters.decay.at(number)
        factors = {} if step.resume == "no-factors" else dict(factors)
        for key, source in sources.items():
            for passes in updates[number][key[0]]:
                by_rank = []
                for rank in range(case.world_size):
                    moments = [
                        source.moment(slice(*one.examples[rank]), scale, role, rounding)
                        for one, scale in passes
                    ]
                    new = kfac.mean_of(moments)
                    old = factors[key] if key in factors else _start(new, role, rounding, facts)
                    by_rank.append(kfac.running_average(old, new, decay))
                factors[key] = average_over_ranks(np.stack(by_rank)[:, None], role)
        yield factors


@dataclass(frozen=True)
class _Source:
    """The rows [N, S, width] of one factor, and what each is divided by."""

    rows: Array
    divisor: int
    is_scaled: bool
    by_scale: dict[float, Array] = field(default_factory=dict)
    """All rows are scaled at once, since equal values round alike in every pass and rank."""

    def moment(self, examples: slice, loss_scale: float, role: str, rounding: Rounding) -> Array:
        scale = loss_scale if self.is_scaled else 1
        if scale not in self.by_scale:
            self.by_scale[scale] = rounding.lift(self.rows) * scale
        rows = cast(self.by_scale[scale][examples], role).reshape(-1, self.rows.shape[-1])
        return kfac.second_moment(rows / scale / self.divisor, len(rows))


def _sources(layer: KroneckerLayer, facts: Facts) -> tuple[_Source, _Source]:
    inputs, upstream = kfac.layer_rows(layer)
    shrunk = isinstance(layer, Convolution) and facts.conventions["convolution_scale"] != "rows"
    inputs = kfac.with_ones(inputs) if layer.bias else inputs
    return (
        _Source(inputs, inputs.shape[1] if shrunk else 1, is_scaled=False),
        _Source(upstream, upstream.shape[1] if shrunk else 1, is_scaled=True),
    )


def _start(first: Array, role: str, rounding: Rounding, facts: Facts) -> Array:
    from_identity = facts.conventions["history_start"] == "identity"
    return rounding.lift(np.eye(len(first)), role) if from_identity else first


def _plain_gradient(layer: KroneckerLayer, step: Step, rounding: Rounding) -> Array:
    """Σ g aᵀ over the step's training passes, averaged over ranks."""
    by_rank = zip(*(one.examples for one in step.kept("train")), strict=True)
    taken = [np.concatenate([np.arange(*ends) for ends in ranges]) for ranges in by_rank]

    def mean(layer: KroneckerLayer) -> Array:
        gradients = layer_gradients(layer)
        each = gradients["weight"].reshape(*gradients["weight"].shape[:2], -1)
        each = with_bias_column(each, gradients["bias"]) if layer.bias else each
        # Ranks take different numbers of examples, so the shorter are filled up with zeros.
        padded = np.concatenate([each, np.zeros_like(each[:1])])
        chosen = np.array(list(zip_longest(*taken, fillvalue=-1))).T
        return average_over_ranks(padded[chosen], "store")

    size = mean(map_arrays(np.abs, layer))
    # One matrix product may add up all positions of all of a rank's examples.
    rows = max(map(len, taken)) * as_rows(layer)[0].shape[1]
    gradient = either(mean(rounding.lift(layer)), chained(rounding.lift(mean(layer)), size, rows))
    return terms_rounded(gradient, size, "the loss scale", "undoing it")


def _solver(case: KfacStepsCase, a: Array, g: Array, damping: float, facts: Facts) -> Solver:
    """Decompose now, to solve later. Only the `eigen` method sees a later damping."""

    def invert(factor: Array) -> Array:
        inverse = kfac.damped_inverse(factor, damping, stored_in=case.inverse_dtype)
        sent = case.workers > 1 and "one-triangle" in facts.orders
        return one_triangle(inverse, factor) if sent else inverse

    if case.method == "inverse":
        inverse_a, inverse_g = invert(a), invert(g)
    else:
        eigen_a, eigen_g = (kfac.decompose(each, stored_in=case.inverse_dtype) for each in (a, g))

    def solve(gradient: Array, current: float) -> Array:
        gradient = cast(gradient, case.inverse_dtype)
        if case.method == "inverse":
            return cast(kfac.sandwich(inverse_g, gradient, inverse_a), "store")
        used = current if case.method == "eigen" else damping
        return cast(kfac.solve_exactly_damped(gradient, eigen_a, eigen_g, used), "store")

    return solve
