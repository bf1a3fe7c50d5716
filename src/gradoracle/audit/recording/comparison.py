"""The gradient of one backward pass against its float64 twin.

The noise is the error of the same tape in the precision that really ran. One plain replay settles
most passes. A difference is only called a fault after more replays, with weights and loss scale
jittered so that everything rounds another way.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from gradoracle.audit import sums
from gradoracle.audit.recording.replays import FURTHER_REPLAYS, MARGIN, Replays
from gradoracle.audit.recording.together import Together
from gradoracle.audit.records import Comparison, Fault, Sketches
from gradoracle.audit.tape import custom, differences
from gradoracle.audit.tape.nodes import Node
from gradoracle.audit.tape.replay import Graph
from gradoracle.cases import FORMATS, Array


@dataclass(frozen=True, kw_only=True)
class Observed:
    sketches: Sketches
    losses: list[torch.Tensor]
    precision: str
    together: Together
    suspects: Callable[[], Iterator[tuple[str, str, str]]]
    """What could make a gradient differ from the tape's: a signature, words, and a place."""
    compiled: bool
    stale_autocast: str | None
    """Where an optimizer stepped inside an autocast block that is still open."""


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def compare(graph: Graph, names: Mapping[Node, str], observed: Observed) -> Comparison:
    replays = Replays(graph, names, observed.precision, observed.together)
    real = sums.table(observed.sketches, replays.order)
    if not np.isfinite(replays.exact).all():
        return Comparison(unjudged="the twin's gradient is not finite, although the run's is")
    same_forward = all(map(torch.equal, observed.losses, replays.runs[0].losses))
    factor, factor_allowance = _common_factor(real, replays, same_forward)
    errors = sums.row_norms(real / factor - replays.exact)
    for _ in range(FURTHER_REPLAYS):
        is_close = (errors <= replays.allowances()).all() and replays.follows(observed.losses)
        if is_close or len(replays.runs) > FURTHER_REPLAYS:
            break
        replays.again()
    right, allowances = replays.exact, replays.allowances()
    noise = sums.size(allowances) / MARGIN / (sums.size(right) or math.inf)
    is_sharp = (
        same_forward and not observed.compiled and replays.roundoff > sums.roundoff("float32")
    )
    if is_sharp and (closer := _beyond_backward_noise(real / factor, replays)):
        right, errors, allowances = closer
    sizes = np.maximum(sums.row_norms(replays.exact), np.maximum(allowances / MARGIN, 1e-300))
    relative = zip((errors / sizes).tolist(), (allowances / sizes).tolist(), strict=True)
    outcomes = [differences.examine(probe) for probe in replays.twin.probes]
    notes = replays.twin.notes | {outcome for outcome in outcomes if isinstance(outcome, str)}
    faults = [
        _located(o, p.node, graph, names)
        for o, p in zip(outcomes, replays.twin.probes, strict=True)
        if isinstance(o, Fault)
    ]
    gaps = sorted(note.removeprefix(custom.GAP) for note in notes if note.startswith(custom.GAP))
    comparison = Comparison(
        errors=dict(zip(replays.order, relative, strict=True)),
        factor=factor,
        factor_allowance=factor_allowance,
        allowances=dict(zip(replays.order, (allowances * abs(factor)).tolist(), strict=True)),
        notes=tuple(sorted(note for note in notes if not note.startswith(custom.GAP))),
    )
    if observed.stale_autocast and not same_forward and not observed.compiled:
        faults.append(_stale_weights(observed.stale_autocast))
    elif not observed.compiled and not replays.follows(observed.losses):
        gaps.append(
            "the recorded torch calls do not give the script's loss, so something changed a "
            "tensor out of torch's sight, such as NumPy or a kernel of its own"
        )
    elif (errors > allowances).any() and not faults:
        faults.append(_mismatch(comparison, real, right, observed))
    elif underflow := _underflow(replays, graph, observed.precision):
        faults.append(underflow)
    elif MARGIN * noise > 1 and is_sharp:
        note = f"{observed.precision} rounding alone moves the gradient by a quarter or more"
        comparison = replace(comparison, notes=(*comparison.notes, note))
    elif MARGIN * noise > 1:
        gaps.append(
            f"{observed.precision} rounding is as large as the gradient itself, so even zeros "
            "would pass. Audit the script in float32"
        )
    return replace(comparison, faults=tuple(faults), unjudged="; ".join(gaps) or None)


def _common_factor(real: Array, replays: Replays, same_forward: bool) -> tuple[float, float]:
    """A factor on the whole gradient belongs to the microbatch's weight, and is judged there."""
    plain = replays.tables[0]
    factor = sums.multiple(real, plain)
    # One large gradient that is off does not make a common factor.
    own = [sums.multiple(row, right) for row, right in zip(real, plain, strict=True) if right.any()]
    if own and abs(float(np.median(own)) - 1) < abs(factor - 1) / 2:
        return 1.0, 0.0
    if not abs(factor - 1) > 2 * replays.roundoff or not factor:
        return 1.0, 0.0
    if same_forward:
        *_, others = replays.with_the_same_forward()
    else:
        others = [replays.again() for _ in range(FURTHER_REPLAYS)]
    moves = np.array([sums.multiple(other, plain) - 1 for other in others])
    allowance = MARGIN * float(np.sqrt(np.mean(moves**2))) + replays.roundoff
    fits = (sums.row_norms(real / factor - replays.exact) <= replays.allowances()).all()
    return (factor, allowance) if fits and abs(factor - 1) > allowance else (1.0, 0.0)


def _beyond_backward_noise(real: Array, replays: Replays) -> tuple[Array, Array, Array] | None:
    """The plain replay, with the errors from it and their allowances, if any is exceeded.

    Most 16-bit noise comes from the forward pass. Where the replay repeats that bit for bit, it is
    a much closer yardstick than the twin, for a gradient's direction and more so for its length.
    """
    plain = replays.tables[0]
    sizes = sums.row_norms(plain)

    def along(rows: Array) -> Array:
        return np.asarray(np.abs(((rows - plain) * plain).sum(-1)) / np.where(sizes, sizes, 1))

    errors, floor = sums.row_norms(real - plain), replays.roundoff * sizes
    if (errors <= floor).all():
        return None
    for others in replays.with_the_same_forward():
        whole = np.max([sums.row_norms(other - plain) for other in others], axis=0)
        lengths = np.sqrt(np.mean([along(other) ** 2 for other in others], axis=0))
        allowances = MARGIN * np.maximum(whole, floor)
        # A gradient of few elements, or one that is itself only noise, has no length to speak of.
        has_length = (np.count_nonzero(plain, axis=-1) > 30) & (whole < MARGIN * floor)
        allowed_along = np.where(has_length, MARGIN * lengths + 1.5 * floor, np.inf)
        is_longer = along(real) > allowed_along
        if not ((errors > allowances) | is_longer).any():
            return None
    return plain, errors, np.where(is_longer, allowed_along, allowances)


def _located(fault: Fault, node: Node, graph: Graph, names: Mapping[Node, str]) -> Fault:
    before = [names[start] for start in graph.starts if start.reach & node.reach]
    return replace(fault, layer=before[-1] if before else None)


def _mismatch(found: Comparison, real: Array, right: Array, observed: Observed) -> Fault:
    wrong = [name for name, (error, allowed) in found.errors.items() if error > allowed]
    # The gradient flows backwards, so the fault starts at the parameter that was used last.
    first, row = wrong[-1], list(found.errors).index(wrong[-1])
    error, allowed = found.errors[first]
    factor = sums.multiple(real[row], right[row])
    rest = sums.size(real[row] - factor * right[row])
    how = f"off by {error:.2%}, where {observed.precision} explains {allowed:.2g}"
    if rest <= found.allowances[first]:
        how = f"× {factor:.4g}"
    unknown = ("gradient: differs from twin", "a tensor changed between forward and backward", "")
    signature, looks_like, where = next(observed.suspects(), unknown)
    if first not in observed.sketches:
        signature, how = "flow: cut from graph", "missing"
        looks_like = "reentrant checkpointing or a custom function, whose inputs need no gradient"
    return Fault(
        signature=signature,
        title=f"{len(wrong)} of {len(found.errors)} gradients differ from the float64 twin's",
        rows=(("its gradient", how),),
        looks_like=looks_like,
        where=where or None,
        layer=first,
        ratio=max(error / max(allowed, 1e-300) for error, allowed in found.errors.values()),
    )


def _stale_weights(where: str) -> Fault:
    return Fault(
        signature="gradient: stale autocast weights",
        title="the forward pass used the weights of an earlier step",
        looks_like="an autocast block around the optimizer's step. It keeps its 16-bit copies of "
        "the weights until it ends, so it should hold only the forward pass",
        where=where,
    )


def _underflow(replays: Replays, graph: Graph, precision: str) -> Fault | None:
    """Float16 is at fault if a loss scale would make it as much better as bfloat16 is worse."""
    whole = sums.size(replays.exact)
    error = sums.size(replays.tables[0] - replays.exact)
    gain = MARGIN * FORMATS["bfloat16"].roundoff / replays.roundoff
    if precision != "float16" or error <= gain * replays.roundoff * whole:
        return None
    tried = {s: sums.size(replays.rescaled(s) - replays.exact) for s in (2.0**8, 2.0**15, 2.0**22)}
    best = min(tried, key=lambda scale: np.nan_to_num(tried[scale], nan=np.inf))
    if not error > gain * tried[best]:
        return None
    return Fault(
        signature="gradient: float16 underflow",
        title="the gradient underflows in float16",
        rows=(
            ("error", f"{error / whole:.1%} of the gradient"),
            (f"loss × {best:g}", f"{tried[best] / whole:.2%}"),
        ),
        looks_like="float16 without a loss scale, or with too small a one",
        ratio=error / (gain * tried[best]) if tried[best] else None,
    )
