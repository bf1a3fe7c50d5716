"""The record of a step, with other names for its parameters."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from gradoracle.audit import sums
from gradoracle.audit.records import Backward, Clip, Fault, Sketches, Snapshot, Step

T = TypeVar("T")
Rename = Callable[[str], str]


def renamed(step: Step, rename: Rename) -> Step:
    """Where two parameters get one name, a backward pass's gradients for them add up."""
    return replace(
        step,
        sizes=_keys(step.sizes, rename),
        backwards=tuple(_backward(each, rename) for each in step.backwards),
        clips=tuple(_clip(clip, rename) for clip in step.clips),
        gradient=step.gradient and _snapshot(step.gradient, rename),
        weights=step.weights and _snapshot(step.weights, rename),
        updates=tuple(replace(u, faults=_faults(u.faults, rename)) for u in step.updates),
        faults=_faults(step.faults, rename),
    )


def _backward(backward: Backward, rename: Rename) -> Backward:
    sketches: Sketches = {}
    for name, values in backward.sketches.items():
        sums.add_to(sketches, {rename(name): values})
    found = backward.comparison
    comparison = replace(
        found,
        errors=_keys(found.errors, rename),
        allowances=_keys(found.allowances, rename),
        faults=_faults(found.faults, rename),
    )
    cuts, exports = _keys(backward.cuts, rename), _keys(backward.exports, rename)
    return replace(backward, sketches=sketches, comparison=comparison, cuts=cuts, exports=exports)


def _clip(clip: Clip, rename: Rename) -> Clip:
    return replace(
        clip,
        names=tuple(map(rename, clip.names)),
        before=_snapshot(clip.before, rename),
        after=_snapshot(clip.after, rename),
        expected=clip.expected and _snapshot(clip.expected, rename),
    )


def _snapshot(snapshot: Snapshot, rename: Rename) -> Snapshot:
    return replace(
        snapshot,
        sketches=_keys(snapshot.sketches, rename),
        norms=_keys(snapshot.norms, rename),
        offsets=_keys(snapshot.offsets, rename),
    )


def _faults(faults: tuple[Fault, ...], rename: Rename) -> tuple[Fault, ...]:
    return tuple(replace(fault, layer=fault.layer and rename(fault.layer)) for fault in faults)


def _keys(by_name: Mapping[str, T], rename: Rename) -> dict[str, T]:
    return {rename(name): value for name, value in by_name.items()}
