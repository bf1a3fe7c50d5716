"""The results of an audit, from the records of all ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np

from gradoracle.audit import sums
from gradoracle.audit.judging import clipping, flow, known, ranks, weights
from gradoracle.audit.judging.window import Outcome, Window
from gradoracle.audit.records import Fault, RankRecord, Unjudgeable
from gradoracle.cases import FORMATS
from gradoracle.cases.case import counted
from gradoracle.reports.audit_model import Audit, AuditedStep, LayerError
from gradoracle.reports.model import UNBOUNDED, Finding, Report, Result, Run, Status

MOST_ROUNDED_AWAY = 0.75
_LIBRARIES = ("accelerate", "deepspeed", "lightning", "peft", "transformers", "trl")


def report_of(records: Sequence[RankRecord], run: Run, script: str, objective: str) -> Report:
    results: list[Result] = []
    reasons = _reasons(records)
    steps, windows = [], list(_windows(records, reasons))
    several = len({window.first.optimizer for window in windows}) > 1
    remarks = [note for record in records for note in record.notes]
    for window in windows:
        name = f"step {window.first.number}"
        name += f" of optimizer {window.first.optimizer}" if several else ""
        with np.errstate(all="ignore"):
            outcomes, step = _judged(window, name, objective)
        if not outcomes:
            remarks.append(f"the loss scaler skipped {name}, as a gradient overflowed")
            continue
        steps.append(step)
        results += [_result(window, name, *each, records[0].device) for each in outcomes.items()]
    if not reasons and len({len(record.steps) for record in records}) > 1:
        reasons.append("the ranks made different numbers of optimizer steps")
    if not reasons and not results:
        reasons.append("the loss scaler skipped every step. Let the script run for more steps")
    if reasons:
        stopped: dict[str, Any] = {
            "family": "audit",
            "backend": "audit",
            "device": records[0].device,
        }
        results.append(Result(id="audit/run", status="error", reason="\n".join(reasons), **stopped))
    stack = {library for window in windows for library in window.first.stack}
    updates = {
        "versions": run.versions | {name: _version(name) for name in _LIBRARIES if name in stack},
        "hardware": run.hardware | {"device": records[0].device, "ranks": len(records)},
        "remarks": tuple(("note", remark) for remark in dict.fromkeys(remarks)),
    }
    entries = known.entries() if any(f.deviation for r in results for f in r.findings) else ()
    report = Report.of(run.model_copy(update=updates), results, entries)
    audit = Audit(script=script, objective=objective, steps=tuple(steps))
    return report.model_copy(update={"audit": audit})


def _reasons(records: Sequence[RankRecord]) -> list[str]:
    """Why ranks stopped early. One rank's trouble often brings the others down."""
    first_rank = {r.stopped_by: rank for rank, r in reversed(list(enumerate(records)))}
    if len(first_rank) == 1:
        return [reason for reason in first_rank if reason]
    return sorted(f"rank {rank}: {reason}" for reason, rank in first_rank.items() if reason)


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "unknown"


def _windows(records: Sequence[RankRecord], reasons: list[str]) -> Iterator[Window]:
    """It adds to `reasons` if it has to stop."""
    latest: dict[int, Window] = {}
    for steps in zip(*(record.steps for record in records), strict=False):
        optimizer = steps[0].optimizer
        try:
            latest[optimizer] = Window(steps, latest.get(optimizer))
        except Unjudgeable as reason:
            reasons.append(str(reason))
            return
        yield latest[optimizer]


def _judged(window: Window, name: str, objective: str) -> tuple[dict[str, Outcome], AuditedStep]:
    gradients = [step.gradient for step in window.steps]
    if not any(gradients):
        return _skipped(window), AuditedStep(name=name)
    outcomes = {"ranks": ranks.judge(window)} if len(window.steps) > 1 else {}
    if not all(gradients):
        return outcomes, AuditedStep(name=name)
    if not all(gradient and sums.is_finite(gradient.sketches) for gradient in gradients):
        return {"gradient": _not_finite(window)}, AuditedStep(name=name)
    if not all(sums.is_finite(each.backward.sketches) for each in window.microbatches):
        reason = "a gradient was not finite, and the script replaced it. Audit it without that"
        return {"gradient": Outcome(unjudged=reason)}, AuditedStep(name=name)
    clipped = clipping.judge(window)
    if clipped.outcome.summary or clipped.outcome.faults:
        outcomes["clipping"] = clipped.outcome
    differ = [f for f in outcomes.get("ranks", Outcome()).faults if "weights" not in f.signature]
    flowed = flow.judge(window, None if differ else clipped.unclipped, objective)
    weighed = weights.judge(window, flowed, objective, clipped.hides_scale)
    if not flowed.is_measured and not weighed.outcome.faults:
        weighed = weights.Weighing(Outcome(left_out="another fault hides the weights"))
    if wrong_clip := weights.as_wrong_clip(window, flowed, weighed, objective):
        outcomes["clipping"], weighed = Outcome(faults=[wrong_clip[0]]), wrong_clip[1]
    outcomes["gradient"], layers = _gradient(window)
    outcomes["update"], rounded_away = _update(window)
    step = AuditedStep(
        name=name, weights=tuple(weighed.points), layers=layers, rounded_away=rounded_away
    )
    return outcomes | {"flow": flowed.outcome, "weights": weighed.outcome}, step


def _skipped(window: Window) -> dict[str, Outcome]:
    """A skip is right if a backward pass overflowed, or if their sum may have."""
    reach = sum(sums.row_norms(each.rows) for each in window.microbatches)
    if not np.all(2 * reach < FORMATS[window.dtype].largest ** 0.5):
        return {}
    fault = Fault(
        signature="flow: step skipped",
        title="the step is skipped, although every backward pass gave a finite gradient",
        looks_like="an overflow that is left over from an earlier step",
        where=window.first.where,
    )
    return {"flow": Outcome(faults=[fault])}


def _not_finite(window: Window) -> Outcome:
    spoiled = (m for m in window.microbatches if not sums.is_finite(m.backward.sketches))
    first = next(spoiled, None)
    rows: tuple[tuple[str, str], ...] = ()
    where, layer = window.place_of_edit(clears=False) or window.first.where, None
    words = "an overflow while gradients were added up or rescaled, or one that is left over"
    if first:
        sketches = first.backward.sketches
        layer = next(name for name in sketches if not np.isfinite(sketches[name]).all())
        words = "an overflow, or 0 · ∞ as behind a mask or in the mean of no targets"
        rows, where = (("first in", window.label(first)),), first.backward.where
    fault = Fault(
        signature="gradient: not finite",
        title="the optimizer gets a gradient that is not finite",
        rows=rows,
        looks_like=words,
        where=where,
        layer=layer,
    )
    return Outcome(faults=[fault])


def _gradient(window: Window) -> tuple[Outcome, tuple[LayerError, ...]]:
    outcome, worst = Outcome(ratio=0.0), dict[str, tuple[float, LayerError]]()
    for microbatch in window.own:
        backward, found = microbatch.backward, microbatch.backward.comparison
        outcome.unjudged = outcome.unjudged or found.unjudged
        outcome.notes += found.notes
        for fault in found.faults:
            if all(fault.signature != other.signature for other in outcome.faults):
                rows = (("first in", window.label(microbatch)), *fault.rows)
                outcome.faults.append(
                    replace(fault, rows=rows, where=fault.where or backward.where)
                )
        for name, (error, allowance) in found.errors.items():
            ratio = error / allowance if allowance else UNBOUNDED * bool(error)
            if name in window.first.sizes and ratio >= worst.get(name, (0.0,))[0]:
                layer = LayerError(name=name, error=min(error, UNBOUNDED), allowance=allowance)
                worst[name] = ratio, layer
    outcome.ratio = max((ratio for ratio, _ in worst.values()), default=0.0)
    matches = counted(len(worst), "parameter matches", "parameters match")
    outcome.summary = f"{matches} float64, within {window.precision} noise"
    if not worst and not outcome.unjudged:
        outcome.left_out = "no backward pass reached the optimizer"
    return outcome, tuple(layer for _, layer in worst.values())


def _update(window: Window) -> tuple[Outcome, float | None]:
    updates = [update for step in window.steps for update in step.updates]
    faults = [fault for fault in window.first.faults if fault.signature.startswith("update")]
    faults += [replace(f, where=window.first.where) for u in updates for f in u.faults]
    formulas = dict.fromkeys(update.formula for update in updates if update.formula)
    outcome = Outcome(
        summary=f"the {' and '.join(formulas)} update",
        faults=faults[:1],
        unjudged=next((update.unjudged for update in updates if update.unjudged), None),
        left_out=None if formulas else "no parameter had a gradient",
        ratio=max((update.ratio for update in updates), default=0.0),
        notes=list(window.first.notes),
    )
    if not (intended := sum(update.intended for update in updates)):
        return outcome, None
    lost = sum(update.rounded_away for update in updates) / intended
    outcome.summary += f", of which 16-bit weights round away {lost:.0%}"
    if lost > MOST_ROUNDED_AWAY:
        fault = Fault(
            signature="update: rounded away",
            title=f"16-bit weights round away {lost:.0%} of the update",
            looks_like="moves below half a weight's last bit. Keep the weights in float32",
            where=window.first.where,
        )
        outcome.faults.append(fault)
    return outcome, lost


def _result(window: Window, step: str, check: str, outcome: Outcome, device: str) -> Result:
    status: Status = "pass"
    if outcome.faults or outcome.unjudged or outcome.left_out:
        status = "fail" if outcome.faults else "unsupported" if outcome.unjudged else "not-run"
    titles = "; ".join(fault.title for fault in outcome.faults)
    stages = [int(trait[4:]) for trait in window.first.stack if trait.startswith("zero")]
    return Result(
        id=f"audit/{check}[{step}]",
        family="audit",
        backend="audit",
        variant=step,
        dtype=window.precision,
        world_size=len(window.steps),
        zero_stage=stages[0] if stages else None,
        device=device,
        status=status,
        reason=titles or outcome.unjudged or outcome.left_out or outcome.summary,
        cases=1,
        passed_cases=int(status == "pass"),
        worst_ratio=_ratio(outcome.ratio),
        findings=tuple(_finding(window, fault) for fault in outcome.faults),
        notes=tuple(dict.fromkeys(outcome.notes)),
    )


def _ratio(ratio: float | None) -> float | None:
    return None if ratio is None else float(np.nan_to_num(ratio, nan=UNBOUNDED))


def _finding(window: Window, fault: Fault) -> Finding:
    closing = {"first layer": fault.layer, "looks like": fault.looks_like, "where": fault.where}
    rows = [*fault.rows, *closing.items()]
    check = fault.signature.partition(":")[0]
    return Finding(
        requirement=f"audit/{check}",
        signature=fault.signature,
        known=False,
        deviation=known.explaining(fault, window),
        counterexample="",
        output=fault.layer or "",
        message=fault.title,
        ratio=_ratio(fault.ratio),
        looks_like=fault.looks_like,
        details=tuple((name, text) for name, text in rows if text),
    )
