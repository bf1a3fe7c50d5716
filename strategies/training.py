"""Draw training steps in which every microbatch, on every rank, has a gradient of its own."""

from hypothesis import strategies as st

from gradoracle.cases.training import Microbatch, StepsCase
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import draw_filler, draw_shapes

_LEARNING_RATES = (1.0, 0.5, 2.0)


def draw_steps(
    draw: st.DrawFn, space: Space, scale: float, loss_scale: float, microbatches: int
) -> StepsCase:
    """`scale` is the size of the gradients' elements."""
    fill = draw_filler(draw, space.format)
    shapes = draw_shapes(draw, most=5)
    unused = space.choose(draw, "unused") if len(shapes) > 1 else "never"
    # One parameter is always used, so that there is always something to differentiate.
    anchor = between(draw, 0, len(shapes) - 1) if unused != "never" else None

    def microbatch(size: float) -> Microbatch:
        rows = space.world_size if unused == "on-some-ranks" else 1
        absent = fill.random.random((rows, len(shapes))) < (0 if anchor is None else 0.45)
        return tuple(
            tuple(
                None if absent[rank % rows, index] and index != anchor else fill(shape, size)
                for index, shape in enumerate(shapes)
            )
            for rank in range(space.world_size)
        )

    sizes = [scale] + [scale * pick(draw, (1, 2, 0.25)) for _ in range(pick(draw, (0, 1, 1, 2)))]
    group_count = between(draw, 1, min(len(shapes), len(_LEARNING_RATES)))
    interleaved = group_count > 1 and sometimes(draw)
    return StepsCase(
        dtype=space.dtype,
        shapes=tuple(shapes),
        windows=tuple(tuple(microbatch(size) for _ in range(microbatches)) for size in sizes),
        microbatches=microbatches,
        groups=tuple(
            index % group_count if interleaved else index * group_count // len(shapes)
            for index in range(len(shapes))
        ),
        learning_rates=_LEARNING_RATES[:group_count],
        loss_scale=loss_scale,
        options=space.draw_options(draw),
    )
