"""Cases with a config's settings fixed, and nothing that would take unusual code.

Every parameter is used, every window is full, and no gradient is read or edited. So a failure
is the config's alone.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

from hypothesis import assume
from hypothesis import strategies as st

from gradoracle.cases import Case
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.clipping import ClippedStepsCase, window_norm
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.cases.training import StepsCase
from gradoracle.cases.window import WORK_EXTRAS
from gradoracle.configs.model import LOADER, MESH, STEP, Setup
from gradoracle.strategies.accumulation import loader_cases
from gradoracle.strategies.mesh_steps import mesh_step_cases
from gradoracle.strategies.space import Space, pick, sometimes
from gradoracle.strategies.training import draw_steps


def cases_for(setup: Setup, space: Space) -> st.SearchStrategy[Case]:
    usual = {"unused": ("never",)} | dict.fromkeys(WORK_EXTRAS, (False,))
    space = replace(space, choices={**space.choices, **usual}, options=setup.options)
    if setup.property_id == MESH:
        return _mesh_steps(setup, space)
    if setup.property_id == LOADER:
        plain = partial(replace, inner_loop=None, abandon_after=None)
        steps_drawn = st.sampled_from(setup.microbatches)
        return st.builds(plain, loader_cases(space), microbatches=steps_drawn)
    steps: st.SearchStrategy[StepsCase]
    steps = _steps(setup, space) if setup.property_id == STEP else _windows(setup, space)
    if setup.options.get("use_orig_params") == setup.options.get("shard_each_module") == (False,):
        # The whole model is then one flat parameter, which has one learning rate.
        steps = steps.map(lambda c: replace(c, groups=(0,) * len(c.shapes), learning_rates=(1.0,)))
    return steps.filter(_fills_every_rank)


def refit(case: Case, setup: Setup) -> Case | None:
    """The same gradients under other settings, or None if they do not carry over."""
    if not isinstance(case, StepsCase | MeshStepsCase) or case.dtype != setup.dtype:
        return None
    if case.microbatches not in setup.microbatches or case.loss_scale != setup.loss_scale:
        return None
    options = {name: values[0] for name, values in setup.options.items()}
    options |= {n: v for n, v in case.options.items() if v in setup.options.get(n, ())}
    if isinstance(case, ClippedStepsCase | MeshStepsCase):
        return replace(case, options=options, clip="none" if setup.limits == (0,) else case.clip)
    return replace(case, options=options, **setup.formats)


@st.composite
def _steps(draw: st.DrawFn, setup: Setup, space: Space) -> ClippedStepsCase:
    limit = pick(draw, setup.limits)
    if setup.dtype == "float16":
        # The scaled gradient must fit, and the weights must not vanish.
        size = max(min(2.0 ** pick(draw, (0, 4, -3)) / setup.loss_scale, 16), 2.0**-11)
    else:
        # The limit is fixed, so the gradients move to both sides of it.
        exponent = min(max(round(math.log2(limit or 1)), -20), 20)
        size = 2.0 ** (exponent + pick(draw, (0, -1, -2, -3, -4, -5, -12, 8)))
    steps = draw_steps(draw, space, size, setup.loss_scale, pick(draw, setup.microbatches))
    if limit is None:
        norm = window_norm(pick(draw, steps.windows), 2)
        limit = max(norm * pick(draw, (2, 0.5, 0.98, 1.02, 2.0**-4, 2.0**8)), 2.0**-10)
    spoilable = steps.windows
    if steps.options.get("loss_scaling") == "growing":
        # A scale first grows in the second step, and only if nothing has overflowed.
        assume(len(steps.windows) > 1)
        spoilable = steps.windows[2:]
    if setup.overflows and spoilable and sometimes(draw, 4):
        gradient = pick(draw, pick(draw, pick(draw, pick(draw, spoilable))))
        assert gradient is not None
        gradient.flat[pick(draw, (0, -1))] = pick(draw, (math.inf, -math.inf, math.nan))
    return ClippedStepsCase(**vars(steps), clip="norm" if limit else "none", limit=limit or 1.0)


@st.composite
def _windows(draw: st.DrawFn, setup: Setup, space: Space) -> AccumulationCase:
    size = min(1.0, 8 / setup.loss_scale)
    steps = draw_steps(draw, space, size, setup.loss_scale, pick(draw, setup.microbatches))
    return AccumulationCase(**vars(steps), **setup.formats)


@st.composite
def _mesh_steps(draw: st.DrawFn, setup: Setup, space: Space) -> MeshStepsCase:
    wanted = {**setup.choices, "overflow": (False, False, setup.overflows)}
    choices = {
        name: tuple(value for value in values if value in wanted.get(name, values)) or values
        for name, values in space.choices.items()
    }
    space = replace(space, choices=choices | {"loss_scale": (setup.loss_scale,)})
    case = draw(mesh_step_cases(space, clipped=True, microbatches=setup.microbatches))
    limit = pick(draw, setup.limits)
    if limit:
        # The limit is fixed, so the loss moves, which puts the gradient on either side of it.
        factor = 2.0 ** min(max(round(math.log2(limit / case.limit)), -20), 20)
    else:
        factor = min(1.0, 128 / setup.loss_scale)
    return replace(
        case,
        clip="none" if limit == 0 else "norm",
        limit=limit or case.limit * factor,
        loss_weight=case.loss_weight * factor,
        first_norm=case.first_norm * factor,
        learning_rate=case.learning_rate / factor,
    )


def _fills_every_rank(case: StepsCase) -> bool:
    """ZeRO cuts a group into partitions of even size. Only a tiny model leaves one empty."""
    sizes: Counter[int] = Counter()
    for group, shape in zip(case.groups, case.shapes, strict=True):
        sizes[group] += math.prod(shape)
    ranks = case.world_size
    return all(size > 2 * math.ceil(size / (2 * ranks)) * (ranks - 1) for size in sizes.values())
