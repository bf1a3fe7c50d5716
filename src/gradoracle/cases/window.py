"""What else a training loop does while it accumulates."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from gradoracle.cases.case import Case, Scalar

Work = Literal["evaluation", "logging", "idle_forward", "saving", "resuming"]
WORK: tuple[Work, ...] = get_args(Work)

RARELY = (False, False, False, True)
WORK_EXTRAS: dict[str, tuple[Scalar, ...]] = dict.fromkeys((*WORK, "count_change"), RARELY)

Place = tuple[int, int]
"""A window and a microbatch in it; over a data loader, an epoch and a batch."""


@dataclass(frozen=True, kw_only=True)
class Interruption:
    """Other work after the microbatch at `place`. With `before_update`, it comes straight after
    the backward. It must change no output."""

    work: Work
    place: tuple[int, int]
    before_update: bool = False


@dataclass(frozen=True, kw_only=True)
class CountChange:
    """K is `microbatches` from this window on. Windows count from 0."""

    window: int
    microbatches: int


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowCase(Case):
    microbatches: int
    interruptions: tuple[Interruption, ...] = ()
    """Other work between microbatches."""
    count_change: CountChange | None = None
    """A change of K between two windows."""

    def places(self) -> Sequence[Sequence[Place]]:
        """Of each window's microbatches."""
        raise NotImplementedError

    def extra_fields(self) -> tuple[str, ...]:
        return ("interruptions", "count_change")

    def __post_init__(self) -> None:
        change = self.count_change
        if change and min(change.window, change.microbatches) < 1:
            raise ValueError(f"count_change needs a window and a count from 1 up, not {change}")
        for each in self.interruptions:
            if not any(each.place in window for window in self.places()):
                raise ValueError(f"{each.work} is at {each.place}, where there is no microbatch")
            if each.work == "resuming" and self.is_in_window(each):
                raise ValueError("resuming must follow an update: a checkpoint holds no gradient")

    def microbatches_in(self, window: int) -> int:
        """K at that time."""
        change = self.count_change
        return change.microbatches if change and window >= change.window else self.microbatches

    def work_at(self, place: Place, *, before_update: bool) -> list[Work]:
        return [
            each.work
            for each in self.interruptions
            if (each.place, each.before_update) == (place, before_update)
        ]

    def is_in_window(self, interruption: Interruption) -> bool:
        """Whether gradients are waiting for their update then."""
        ends = [window[-1] for window in self.places() if window]
        return interruption.before_update or interruption.place not in ends

    def to_json(self) -> dict[str, Any]:
        """Without the extras that are off, so that readers who know none can still use it."""
        defaults = {each.name: each.default for each in fields(self)}
        off = [n for n in self.extra_fields() if getattr(self, n) == defaults[n]]
        return {name: value for name, value in super().to_json().items() if name not in off}

    def work_in_words(self) -> str:
        words = [
            f", {each.work.replace('_', ' ')} after {'the backward of ' * each.before_update}"
            f"microbatch {each.place[0]}.{each.place[1]}"
            for each in self.interruptions
        ]
        if change := self.count_change:
            words.append(f", K = {change.microbatches} from window {change.window}")
        return "".join(words)

    def work_traits(self) -> dict[str, bool]:
        """Only those that hold, since an adapter that offers no extra can reach none."""
        names = ["count-change"] * bool(self.count_change)
        ends = [window[-1] for window in self.places() if window] if self.interruptions else []
        for each in self.interruptions:
            name = each.work.replace("_", "-")
            names += [name, *[f"{name}-in-window"] * self.is_in_window(each)]
            names += [f"{name}-before-update"] * (each.before_update and each.place in ends)
        return dict.fromkeys(names, True)
