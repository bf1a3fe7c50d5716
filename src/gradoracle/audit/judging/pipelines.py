"""Following each microbatch through the stages of a pipeline.

No library is asked how it is laid out. A stage's output is known by its values at the next
stage's input, and the gradient that comes back must be the one which that stage computed.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from gradoracle.audit import sums
from gradoracle.audit.records import Backward, Comparison, Crossing, Fault, Step, Unjudgeable

T = TypeVar("T", bound=Hashable)

Place = tuple[int, int]
"""A rank, and the position of a backward pass among those of its step."""


@dataclass(frozen=True, eq=False)
class _Link:
    giver: Place
    taker: Place
    given: Crossing
    taken: Crossing


@dataclass
class Pipeline:
    """The stages of one replica."""

    ranks: list[int]
    """From the first stage to the last."""
    microbatches: list[list[Place]] = field(default_factory=list)
    """Each with its passes, from the first stage to the last."""
    faults: list[Fault] = field(default_factory=list)

    def backwards(self, steps: Sequence[Step]) -> tuple[Backward, ...]:
        return tuple(
            _as_one([steps[rank].backwards[at] for rank, at in places], number)
            for number, places in enumerate(self.microbatches)
        )

    def finished(self, step: Step, rank: int, backwards: int) -> int:
        """How many microbatches a rank was done with after so many passes of its run."""
        return sum(
            all(step.backwards[at].number < backwards for on, at in places if on == rank)
            and any(each.number < backwards for each in step.backwards)
            for places in self.microbatches
        )


def pipelines_of(steps: Mapping[int, Step]) -> list[Pipeline]:
    """One for each replica, or none if no rank hands an activation to another."""
    links = list(_links(steps))
    if all(link.giver[0] == link.taker[0] for link in links):
        return []
    passes = {(r, at): each for r, step in steps.items() for at, each in enumerate(step.backwards)}
    _require_all_linked(passes, links)
    depth = dict.fromkeys(passes, 0)
    for _ in links:  # No chain is longer.
        deeper = {each.taker: depth[each.giver] + 1 for each in links}
        if not (deeper := {place: new for place, new in deeper.items() if new > depth[place]}):
            break
        depth |= deeper
    chains = _components(passes, ((link.giver, link.taker) for link in links))
    found = []
    for ranks in _components(steps, ((link.giver[0], link.taker[0]) for link in links)):
        own = [sorted(chain, key=depth.__getitem__) for chain in chains if chain[0][0] in ranks]
        own.sort(key=lambda chain: chain[-1][1])
        longest = max(own, key=len, default=[])
        pipeline = Pipeline(list(dict.fromkeys([*(rank for rank, _ in longest), *ranks])), own)
        pipeline.faults += _faults(pipeline, passes, [k for k in links if k.giver[0] in ranks])
        found.append(pipeline)
    return found


def _links(steps: Mapping[int, Step]) -> Iterator[_Link]:
    waiting: dict[bytes, list[tuple[Place, Crossing]]] = {}
    for rank, step in steps.items():
        for at, backward in enumerate(step.backwards):
            for taken in backward.takes:
                waiting.setdefault(taken.value.tobytes(), []).append(((rank, at), taken))
    for rank, step in steps.items():
        for at, backward in enumerate(step.backwards):
            for given in backward.gives:
                alike = waiting.get(given.value.tobytes(), [])
                if others := [each for each in alike if each[0] != (rank, at)]:
                    # Equal microbatches may have other labels.
                    best = min(others, key=lambda o: sums.size(o[1].gradient - given.gradient))
                    alike.remove(best)
                    yield _Link((rank, at), best[0], given, best[1])


def _require_all_linked(passes: Mapping[Place, Backward], links: Sequence[_Link]) -> None:
    linked = {link.given for link in links}
    for backward in passes.values():
        if not backward.pieces and any(
            g not in linked and g.gradient.any() for g in backward.gives
        ):
            raise Unjudgeable(
                "a stage's output was not found at the input of another. Audit a copy of the run "
                f"that sends its activations unchanged, with one optimizer a rank\n{backward.where}"
            )


def _components(members: Iterable[T], pairs: Iterable[tuple[T, T]]) -> list[list[T]]:
    group_of = {member: [member] for member in members}
    for first, second in pairs:
        if (kept := group_of[first]) is not (joining := group_of[second]):
            kept += joining
            group_of |= dict.fromkeys(joining, kept)
    return list({id(group): group for group in group_of.values()}.values())


def _faults(
    pipeline: Pipeline, passes: Mapping[Place, Backward], links: Sequence[_Link]
) -> Iterator[Fault]:
    stages = max(map(len, pipeline.microbatches), default=0)
    if short := [chain for chain in pipeline.microbatches if len(chain) < stages]:
        yield Fault(
            signature="flow: lost microbatch",
            title=f"{len(short)} of {len(pipeline.microbatches)} microbatches miss a stage",
            looks_like="a schedule that leaves out a stage's backward pass",
            where=passes[short[0][0]].where,
        )
    for link in links:
        giver, sent = passes[link.giver], link.taken.gradient
        used = link.given.gradient * giver.comparison.factor
        within = 4 * sums.roundoff(giver.precision) + giver.comparison.factor_allowance
        if np.isfinite(sent).all() and sums.size(used - sent) > within * sums.size(sent):
            factor = sums.multiple(used, sent)
            is_multiple = sums.size(used - factor * sent) <= within * sums.size(used)
            error = sums.size(used - sent) / (sums.size(sent) or 1)
            first, second = (pipeline.ranks.index(end[0]) for end in (link.giver, link.taker))
            yield Fault(
                signature="flow: changed between stages",
                title=f"stage {first} does not go on with the gradient that stage {second} found",
                rows=(("gradient", f"× {factor:.4g}" if is_multiple else f"off by {error:.2%}"),),
                looks_like="a scale that each stage applies again"
                if is_multiple
                else "the gradient of another microbatch, or a buffer that was not cleared",
                where=giver.where,
            )
            return


def _as_one(passes: Sequence[Backward], number: int) -> Backward:
    """The last stage has the loss, and with it any factor on the whole microbatch."""
    sketches = dict(passes[0].sketches)
    for each in passes[1:]:
        sums.add_to(sketches, each.sketches)
    compared = [each.comparison for each in passes]
    with_loss = [each for each in passes if each is passes[-1] or each.has_loss]
    return replace(
        passes[-1],
        number=number,
        sketches=sketches,
        dtype=sums.coarsest(each.dtype for each in passes),
        precision=sums.coarsest(each.precision for each in passes),
        pieces=tuple(piece for each in with_loss for piece in each.pieces),
        comparison=Comparison(
            errors={name: pair for each in compared for name, pair in each.errors.items()},
            factor=compared[-1].factor,
            factor_allowance=compared[-1].factor_allowance,
            allowances={name: size for each in compared for name, size in each.allowances.items()},
            faults=tuple(fault for each in reversed(compared) for fault in each.faults),
            unjudged=next((each.unjudged for each in compared if each.unjudged), None),
            notes=tuple(note for each in compared for note in each.notes),
        ),
        cuts={name: place for each in passes for name, place in each.cuts.items()},
        exports={name: place for each in passes for name, place in each.exports.items()},
        slips=tuple(place for each in passes for place in each.slips),
        forgotten=(),  # A schedule may run the backward passes in any order.
    )
