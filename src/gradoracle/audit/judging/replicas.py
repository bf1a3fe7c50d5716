"""From what each rank saw of a step to what it would have seen with the whole model.

A *replica* is the ranks that share one batch. Each of its ranks keeps what it holds itself, so
that two copies of a parameter can still be compared, and gets the rest from the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from gradoracle.audit import sums
from gradoracle.audit.judging.pipelines import Pipeline, pipelines_of
from gradoracle.audit.judging.renaming import renamed
from gradoracle.audit.records import Clip, Snapshot, Step, Unjudgeable

_TIED_BY_DEEPSPEED = "tied_modules."
_NOT_REPLICAS = (
    "the ranks train different parameters, and share no activation that the audit can follow. "
    "Audit a copy of the run that is split by DTensor, AutoTP or a pipeline, or not at all"
)


def with_whole_models(steps: Sequence[Step]) -> list[Step]:
    leaders = [_leader(step, rank) for rank, step in enumerate(steps)]
    pipelines = pipelines_of({rank: steps[rank] for rank in dict.fromkeys(leaders)})
    if pipelines and steps[0].reference is not None:
        raise Unjudgeable("`loss` cannot state a pipeline's objective. Use `objective`")
    for pipeline in pipelines:
        stages = {rank: f"stage {at}: " for at, rank in enumerate(pipeline.ranks)}
        steps = [
            renamed(step, stages[leader].__add__) if leader in stages else step
            for step, leader in zip(steps, leaders, strict=True)
        ]
    whole = [_with_all_shards(step, steps) for step in steps]
    replicas = [[leader] for leader in dict.fromkeys(leaders)]
    if pipelines:
        replicas = [pipeline.ranks for pipeline in pipelines]
        ties = dict(_ties([steps[r] for r in replicas[0]], [whole[r] for r in replicas[0]]))
        whole = [renamed(step, lambda name: ties.get(name, name)) for step in whole]
    for pipeline in pipelines:
        whole = _as_one_stage(whole, leaders, pipeline)
    for stages_leaders in replicas:
        mates = {rank: whole[rank] for rank, at in enumerate(leaders) if at in stages_leaders}
        for rank, step in mates.items() if len(mates) > 1 else ():
            whole[rank] = replace(_filled(step, [*mates.values()]), repeats=min(mates) != rank)
    if any(step.sizes != whole[0].sizes for step in whole):
        raise Unjudgeable(_NOT_REPLICAS)
    return whole


def _leader(step: Step, rank: int) -> int:
    return min((other for each in step.backwards for other in each.shared_with), default=rank)


def _with_all_shards(step: Step, steps: Sequence[Step]) -> Step:
    def whole(own: Snapshot | None, of_all: Sequence[Snapshot | None]) -> Snapshot | None:
        return own and sums.completed(own, [each for each in of_all if each])

    def whole_clip(at: int, clip: Clip) -> Clip:
        alike = [other.clips[at] for other in peers if len(other.clips) == len(step.clips)]
        return replace(
            clip,
            before=sums.completed(clip.before, [each.before for each in alike]),
            after=sums.completed(clip.after, [each.after for each in alike]),
            expected=whole(clip.expected, [each.expected for each in alike]),
        )

    peers = [other for other in steps if other.sizes.keys() == step.sizes.keys()]
    return replace(
        step,
        gradient=whole(step.gradient, [other.gradient for other in peers]),
        weights=whole(step.weights, [other.weights for other in peers]),
        clips=tuple(whole_clip(at, clip) for at, clip in enumerate(step.clips)),
    )


def _ties(stages: Sequence[Step], whole: Sequence[Step]) -> Iterator[tuple[str, str]]:
    """Copies of one parameter in two stages: their gradients differed, and were made the same."""
    holders = [(at, name) for at, stage in enumerate(stages) for name in stage.sizes]
    alike: dict[object, list[tuple[int, str]]] = {}
    for at, name in holders:
        plain, gradient = name.partition(": ")[2], whole[at].gradient
        if plain.startswith(_TIED_BY_DEEPSPEED):
            alike.setdefault(plain, []).append((at, name))
        elif gradient and name in gradient.sketches and gradient.sketches[name].any():
            alike.setdefault(gradient.sketches[name].tobytes(), []).append((at, name))
    for key, copies in alike.items():
        own = [sum(sums.table(b.sketches, [n]) for b in stages[at].backwards) for at, n in copies]
        differed = not any(np.allclose(*pair, rtol=0.01, atol=0) for pair in combinations(own, 2))
        if len({at for at, _ in copies}) == len(copies) and (differed or isinstance(key, str)):
            yield from ((name, copies[0][1]) for _, name in copies[1:])


def _as_one_stage(steps: Sequence[Step], leaders: Sequence[int], pipeline: Pipeline) -> list[Step]:
    """The pipeline's ranks get one backward pass for each microbatch, and count time in those."""
    backwards = pipeline.backwards(steps)

    def joined(step: Step, leader: int) -> Step:
        finished = partial(pipeline.finished, steps[leader], leader)
        return replace(
            step,
            backwards=backwards,
            spent=frozenset(),
            clips=tuple(
                replace(c, after_backwards=finished(c.after_backwards)) for c in step.clips
            ),
            edits=tuple(
                replace(e, after_backwards=finished(e.after_backwards)) for e in step.edits
            ),
            faults=(*step.faults, *pipeline.faults),
        )

    return [
        joined(step, leader) if leader in pipeline.ranks else step
        for step, leader in zip(steps, leaders, strict=True)
    ]


def _filled(own: Step, mates: Sequence[Step]) -> Step:
    clips = tuple(clip for mate in mates for clip in mate.clips)
    if all(len(mate.clips) == len(own.clips) for mate in mates):
        clips = tuple(
            _filled_clip(clip, [mate.clips[at] for mate in mates])
            for at, clip in enumerate(own.clips)
        )
    return replace(
        own,
        sizes={name: size for mate in mates for name, size in mate.sizes.items()},
        gradient=_over(own.gradient, [mate.gradient for mate in mates]),
        weights=_over(own.weights, [mate.weights for mate in mates]),
        clips=clips,
        edits=tuple(dict.fromkeys(edit for mate in mates for edit in mate.edits)),
        reads_gradient=any(mate.reads_gradient for mate in mates),
        faults=tuple(dict.fromkeys(fault for mate in mates for fault in mate.faults)),
        notes=tuple(note for mate in mates for note in mate.notes),
    )


def _filled_clip(own: Clip, calls: Sequence[Clip]) -> Clip:
    return replace(
        own,
        names=tuple(dict.fromkeys(name for call in calls for name in call.names)),
        before=sums.merged([*(call.before for call in calls), own.before]),
        after=sums.merged([*(call.after for call in calls), own.after]),
        expected=_over(own.expected, [call.expected for call in calls]),
    )


def _over(own: Snapshot | None, others: Sequence[Snapshot | None]) -> Snapshot | None:
    return own and sums.merged([*filter(None, others), own])
