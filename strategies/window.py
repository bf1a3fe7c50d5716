"""Draw the other work of a training loop, where the adapter offers it."""

from collections.abc import Sequence

from hypothesis import strategies as st

from gradoracle.cases.window import WORK, Interruption, Place
from gradoracle.strategies.space import Space, pick, sometimes


def draw_interruptions(
    draw: st.DrawFn, space: Space, windows: Sequence[Sequence[Place]]
) -> tuple[Interruption, ...]:
    """Each kind of work once or twice, anywhere; resuming only where more training follows."""
    places = [place for window in windows for place in window]
    ends = [window[-1] for window in windows if window and window[-1] != places[-1]]
    found = []
    for work in WORK:
        resumes = work == "resuming"
        if space.choose(draw, work) and (ends or not resumes):
            for _ in range(1 if work in ("saving", "resuming") else pick(draw, (1, 1, 2))):
                place = pick(draw, ends if resumes else places)
                early = not resumes and sometimes(draw, 3)
                found.append(Interruption(work=work, place=place, before_update=early))
    return tuple(found)


def draw_other_count(draw: st.DrawFn, microbatches: int) -> int:
    return pick(draw, [count for count in (1, 2, 3, 4) if count != microbatches])
