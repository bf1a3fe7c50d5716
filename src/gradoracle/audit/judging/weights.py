"""Whether each microbatch, rank and loss term has the weight that the objective gives it."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from gradoracle.audit import sums
from gradoracle.audit.judging import clipping, naming
from gradoracle.audit.judging.flow import Flow
from gradoracle.audit.judging.terms import Entry, Reading, Term, with_chunks_joined
from gradoracle.audit.judging.window import Microbatch, Outcome, Window
from gradoracle.audit.objectives import OBJECTIVES
from gradoracle.audit.records import Fault, Piece
from gradoracle.cases.case import counted
from gradoracle.reports.audit_model import FittedWeight

_MOST_COLUMNS = 8
Shares = dict[Microbatch, tuple[float, float]]


@dataclass
class Weighing:
    outcome: Outcome
    points: list[FittedWeight] = field(default_factory=list)


def judge(window: Window, flow: Flow, objective: str, hides_scale: bool) -> Weighing:
    shares = _snapped(window, flow.shares)
    measured = _weighed(window, shares, objective)
    first = next(iter(shares.values()), (0.0, 0.0))[0]
    if not measured.outcome.faults or not flow.is_measured or not first:
        return measured
    limit = None if hides_scale else _limit_by_hand(window)
    if hides_scale or limit:
        # Clipping has taken the common factor away. It can only have been larger before.
        scale = window.usual_scale
        if limit and len({edit.where for edit in window.first.edits if not edit.clears}) > 2:
            scale = first / (measured.points[0].weight or 1)
        if scale >= first * (1 - clipping.tolerance(window)):
            restored = {m: (share * scale / first, 0.0) for m, (share, _) in shares.items()}
            measured = _weighed(window, restored, objective)
            if limit:
                measured.outcome.notes.append(
                    f"the script's own code clips the norm to {limit:.2g}"
                )
    return measured


def as_wrong_clip(
    window: Window, flow: Flow, measured: Weighing, objective: str
) -> tuple[Fault, Weighing] | None:
    """A factor with no name, that the script applied after it took the gradient's norm."""
    names = [fault.signature for fault in measured.outcome.faults]
    place, gradient = window.place_of_edit(clears=False), window.first.gradient
    if not (names == ["weights: constant factor"] and window.first.reads_gradient and gradient):
        return None
    usual = _weighed(window, dict.fromkeys(flow.shares, (window.usual_scale, 0.0)), objective)
    factor, norm = measured.points[0].weight, clipping.norm_of(gradient)
    fault = Fault(
        signature="clipping: wrong factor",
        title=f"the script scales the gradient by {factor:.4g}, and not to a limit",
        rows=(("norm", f"{norm / factor:.5g} before, and {norm:.5g} after"),),
        looks_like="clipping by hand with a wrong norm, such as a sum of the tensors' norms",
        where=place,
    )
    return (fault, usual) if place and not usual.outcome.faults else None


def _snapped(window: Window, shares: Shares) -> Shares:
    """A factor that is the usual one but for rounding is taken as exact."""
    usual = window.usual_scale
    return {
        each: (usual, 0.0) if abs(share - usual) <= doubt else (share, doubt)
        for each, (share, doubt) in shares.items()
    }


def _limit_by_hand(window: Window) -> float | None:
    """The script wrote to the gradient, and left it with a norm that a person might have typed."""
    gradient = window.first.gradient
    clipped = any(clip.before.norms != clip.after.norms for clip in window.first.clips)
    is_rewritten = window.first.reads_gradient and window.place_of_edit(clears=False)
    if gradient is None or clipped or not is_rewritten:
        return None
    # In 16 bits every norm is near some number of two digits.
    digits, within = (1, 2 * window.roundoff) if window.roundoff > 1e-4 else (2, 1e-4)
    norms = (clipping.norm_of(gradient, norm_type) for norm_type in (2.0, np.inf))
    return next((norm for norm in norms if clipping.is_round(norm, within, digits)), None)


def _weighed(window: Window, shares: Shares, objective: str) -> Weighing:
    if objective == "as-written" or window.first.reference is not None:
        return _as_written(window, shares)
    entries = [
        _entry(microbatch, piece, *share)
        for microbatch, share in shares.items()
        for piece in with_chunks_joined(microbatch.backward.pieces)
        if piece.counts[0]
    ]
    if not any(microbatch.backward.pieces for microbatch in shares):
        reason = "backward is given a gradient and no loss, so there are no targets to count"
        return Weighing(Outcome(unjudged=f"{reason}. Pass --objective as-written"))
    together = _by_terms(window, entries, objective, lambda e: (e.piece.kind, e.piece.term))
    if together.outcome.faults:
        # Backward passes from different lines, as for a GAN's real and fake, are different terms.
        apart = _by_terms(window, entries, objective, _line_and_term)
        return together if apart.outcome.faults else apart
    return together


def _line_and_term(entry: Entry) -> Hashable:
    lines = (entry.microbatch.backward.statement, entry.piece.statement)
    # One loss line with two backward lines is a loop that syncs only its last microbatch.
    return entry.piece.kind, entry.piece.term, lines[1], lines[1] == lines[0]


def _entry(microbatch: Microbatch, piece: Piece, share: float, doubt: float) -> Entry:
    comparison = microbatch.backward.comparison
    relative = doubt / abs(share or 1) + comparison.factor_allowance / abs(comparison.factor)
    return Entry(microbatch, piece, share * comparison.factor, relative)


def _by_terms(
    window: Window, entries: list[Entry], objective: str, key: Callable[[Entry], Hashable]
) -> Weighing:
    grouped: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        grouped.setdefault(key(entry), []).append(entry)
    # A term with a coefficient of 0 is switched off.
    groups = [g for g in grouped.values() if any(e.piece.weight for e in g)] or [*grouped.values()]
    groups.sort(key=lambda group: not (group[0].piece.standard and group[0].piece.uses_data))
    terms: list[Term] = []
    for group in groups:
        terms.append(Term(group, terms, window.replicas))
    weighing = Weighing(Outcome(ratio=0.0))
    for term in terms:
        reading, fault = _judged(window, term, objective)
        weighing.outcome.faults += [fault] if fault else []
        weighing.points += _points(term, reading)
        ratio = float((np.abs(reading.weights - 1) / term.tolerances).max())
        weighing.outcome.ratio = max(weighing.outcome.ratio or 0, ratio)
    faults = {fault.signature: fault for fault in reversed(weighing.outcome.faults)}
    weighing.outcome.faults = [f for f in weighing.outcome.faults if faults[f.signature] is f]
    targets = sum(piece.counts[0] for piece in terms[0].pieces) if terms else 0
    sizes = f"{counted(round(targets), 'target')}, {counted(len(terms), 'term')}"
    weighing.outcome.summary = f"{OBJECTIVES[objective]}: {sizes}"
    return weighing


def _judged(window: Window, term: Term, objective: str) -> tuple[Reading, Fault | None]:
    readings = list(term.readings(objective))
    uneven = max(piece.spread for piece in term.pieces)
    is_uneven = uneven > 1 + term.tolerances.max() and not term.is_statistic
    if is_uneven and objective != "mean-of-sequences":
        words = (
            "a mean of each sequence's mean. If that is meant, pass --objective mean-of-sequences"
        )
        title = f"within a microbatch, some targets weigh {uneven:.3g} times as much as others"
        return readings[0], _fault(
            window, term, readings[0], naming.Likeness("mean of sequence means", title, words)
        )
    if term.main is None and term.pieces[0].is_negated:
        words = "a lost minus sign. To ascend on purpose, pass --objective as-written"
        negated = Reading(-readings[0].weights, readings[0].counts, True)
        wrong_sign = naming.Likeness("wrong sign", "the step makes the loss larger", words)
        return negated, _fault(window, term, negated, wrong_sign)
    if right := next((reading for reading in readings if term.holds(reading.weights)), None):
        return right, None
    for reading in sorted(readings, key=_distance):
        if found := naming.likeness(window, term, reading, objective):
            return reading, _fault(window, term, reading, found)
    nearest = min(readings, key=_distance)
    weights = nearest.weights
    found = naming.Likeness("unequal", naming.UNEQUAL, "")
    if term.holds(weights / (weights.mean() or 1)):
        title = f"the gradient of {term.name} is × {weights.mean():.4g}"
        words = "a wrong divisor. If the factor is meant, pass --objective as-written"
        found = naming.Likeness("constant factor", title, words)
    return nearest, _fault(window, term, nearest, found)


def _distance(reading: Reading) -> float:
    """How far the weights are from 1, in steps coarse enough to keep the likeliest first."""
    return float(np.round(np.abs(np.log(np.abs(reading.weights).mean())) * 2))


def _fault(window: Window, term: Term, reading: Reading, found: naming.Likeness) -> Fault:
    errors = np.abs(reading.weights - 1) / term.tolerances
    worst = term.entries[int(errors.argmax())]
    shown = sorted(np.argsort(-errors, kind="stable")[:_MOST_COLUMNS])
    entries = [term.entries[at] for at in shown]
    columns = {
        "rank": [str(entry.microbatch.rank) for entry in entries],
        "microbatch": [str(entry.microbatch.position) for entry in entries],
        "targets": [f"{reading.counts[at]:g}" for at in shown],
        "weight": [f"{reading.weights[at]:.4g}" for at in shown],
    }
    hidden = {"rank": window.replicas == 1, "targets": not reading.by_target}
    rows = {
        name: "".join(f"{cell:<9} " for cell in cells)
        for name, cells in columns.items()
        if not hidden.get(name)
    }
    rows["weight"] += f"each should be 1 ± {term.tolerances.max():.1g}"
    where = worst.piece.where if term.main else worst.microbatch.backward.where
    if not np.isclose(worst.scale, window.usual_scale):
        where = window.place_of_edit(clears=False) or where
    rows["loss"] = "" if where == worst.piece.where else worst.piece.where
    return Fault(
        signature=f"weights: {found.name}",
        title=found.title,
        rows=tuple((name, text.rstrip()) for name, text in rows.items()),
        looks_like=found.words or None,
        where=where,
        ratio=float(errors.max()),
    )


def _points(term: Term, reading: Reading) -> Iterator[FittedWeight]:
    for at, entry in enumerate(term.entries):
        yield FittedWeight(
            term=term.name,
            rank=entry.microbatch.rank,
            microbatch=entry.microbatch.position,
            targets=reading.counts[at] if reading.by_target else None,
            weight=reading.weights[at],
            allowance=term.tolerances[at],
        )


def _as_written(window: Window, shares: Shares) -> Weighing:
    """Each backward pass is one target, with no say on what it holds."""
    whole = Piece(
        kind="the loss", term=0, statement="", where="", counts=(1.0,), weight=1.0, share=1.0
    )
    entries = [_entry(microbatch, whole, *share) for microbatch, share in shares.items()]
    if not entries:
        return Weighing(Outcome(left_out="no backward pass reached the optimizer"))
    term = Term(entries, [], window.replicas)
    weighing = Weighing(Outcome(OBJECTIVES["as-written"]))
    weights = term.scales / window.usual_scale
    if window.first.reference is not None:
        return _against_reference(window, term, weighing)
    reading = Reading(weights, np.ones(len(entries)), False)
    weighing.points += _points(term, reading)
    if not term.holds(weights):
        found = naming.likeness(window, term, reading, "as-written")
        title = "the backward passes do not reach the optimizer as they were written"
        weighing.outcome.faults.append(
            _fault(window, term, reading, found or naming.Likeness("unequal", title, ""))
        )
    return weighing


def _against_reference(window: Window, term: Term, weighing: Weighing) -> Weighing:
    """The user's own loss says what the gradient should be, before clipping."""
    assert window.first.reference is not None
    right = sums.table(window.first.reference, window.names)
    real, allowed = np.zeros_like(right), window.allowances(sums.row_norms(right), 1)
    for entry in term.entries:
        comparison = entry.microbatch.backward.comparison
        share = entry.scale / comparison.factor
        real += share * entry.microbatch.rows
        allowed += abs(share) * np.array([comparison.allowances.get(n, 0) for n in window.names])
        allowed += abs(share) * entry.doubt * sums.row_norms(entry.microbatch.rows)
    ratios = sums.row_norms(real - right) / allowed
    weighing.outcome.summary, weighing.outcome.ratio = "the given loss", float(ratios.max())
    if (ratios > 1).any():
        factor = sums.multiple(real, right)
        is_multiple = (sums.row_norms(real - factor * right) <= allowed).all()
        error = sums.size(real - right) / (sums.size(right) or 1)
        weighing.outcome.faults.append(
            Fault(
                signature="weights: differs from given loss",
                title="the gradient is not that of the given loss",
                rows=(("gradient", f"× {factor:.4g}" if is_multiple else f"off by {error:.2%}"),),
                where=term.entries[0].microbatch.backward.where,
                layer=None if is_multiple else window.names[int(np.flatnonzero(ratios > 1)[-1])],
                ratio=float(ratios.max()),
            )
        )
    return weighing
