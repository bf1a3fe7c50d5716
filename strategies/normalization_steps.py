"""Cases in which an optimizer takes several steps.

Learning rates are large and weights often start at zero, so that an update is not lost in the
rounding of the weight. With a float16 state, every ε and every squared gradient fits float16.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import FORMATS, Array, DType, Shape
from gradoracle.cases.normalization_steps import (
    AdafactorCase,
    AdafactorGroup,
    AdamCase,
    AdamGroup,
    MuonCase,
    MuonGroup,
    Parameter,
)
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import Filler, draw_filler, draw_shape

_STEPS = (1, 2, 5, 5, 5, 5, 6, 7)
_LEARNING_RATES = (1.0, 0.5, 0.1, 0.02)
_WEIGHT_DECAYS = (0.0, 0.0, 0.5, 0.1)
_BETAS = ((0.5, 0.75), (0.9, 0.999), (0.9, 0.95), (0.0, 0.5), (0.8, 0.3))
# 2⁻⁵⁰ gives second moments of 1e-30, and at 2⁻²⁷ the default ε matters.
_EXPONENTS = (0, 0, 0, -3, -10, -27, -50, 12, 20)
_FLOAT16_EXPONENTS = (0, 0, -2)
_ADAFACTOR_EXTRAS = (
    *("step_rule", "scale_parameter", "momentum", "least_factored"),
    *("decay_offset", "largest_decay", "unscaled_decay", "corrected_decay"),
)
_MOMENTUM_EXTRAS = ("momentum_dtype", "cautious")


@dataclass(frozen=True)
class _Plan:
    """What the parameters and the groups of a case both depend on."""

    space: Space
    groups: int
    scale: float
    other_dtype: DType | None

    def number(self, value: float) -> float:
        """A kernel may take its hyperparameters as float32, so they are rounded beforehand."""
        keeps_all = self.space.dtype == "float64" and not self.other_dtype
        return value if keeps_all else float(FORMATS["float32"].round(value))

    def draw_rates(self, draw: st.DrawFn) -> dict[str, Any]:
        return {
            "lr": self.number(pick(draw, _LEARNING_RATES)),
            "weight_decay": self.number(pick(draw, _WEIGHT_DECAYS)),
        }


@st.composite
def adam_cases(
    draw: st.DrawFn, space: Space, draw_parameter_shape: Callable[[st.DrawFn], Shape] = draw_shape
) -> AdamCase:
    plan = _draw_plan(draw, space)
    epsilons = [2.0**-7, 0.25] if space.dtype == "float16" else [1e-8, 1e-8, 0.25, plan.scale]

    def draw_group() -> AdamGroup:
        first, second = pick(draw, _BETAS)
        return AdamGroup(
            **plan.draw_rates(draw),
            betas=(plan.number(first), plan.number(second)),
            epsilon=plan.number(pick(draw, epsilons)),
        )

    return AdamCase(
        **_draw_run(draw, plan, draw_parameter_shape),
        groups=tuple(draw_group() for _ in range(plan.groups)),
        decoupled=space.choose(draw, "decoupled"),
        amsgrad=space.choose(draw, "amsgrad"),
        maximize=space.choose(draw, "maximize"),
    )


@st.composite
def adafactor_cases(
    draw: st.DrawFn, space: Space, draw_parameter_shape: Callable[[st.DrawFn], Shape] | None = None
) -> AdafactorCase:
    plan = _draw_plan(draw, space)
    groups = tuple(_draw_adafactor_group(draw, plan) for _ in range(plan.groups))
    usual = _draw_shape_to_factor if len(space.choices["least_factored"]) > 1 else draw_shape
    run = _draw_run(draw, plan, draw_parameter_shape or usual)
    return AdafactorCase(**run, groups=groups, maximize=space.choose(draw, "maximize"))


def _draw_adafactor_group(draw: st.DrawFn, plan: _Plan) -> AdafactorGroup:
    space = plan.space
    epsilons = (None, None, 0.5, 2.0**-5 if space.dtype == "float16" else 2.0**-30)
    group = AdafactorGroup(
        **plan.draw_rates(draw),
        decay_exponent=pick(draw, (-0.8, -1.0, -0.3)),
        epsilon=pick(draw, epsilons),
        least_scale=pick(draw, (1.0, 1e-3, 0.25)),
        clip=pick(draw, (1.0, 1.0, 1.25, 4.0)),
        **{name: space.choose(draw, name) for name in _ADAFACTOR_EXTRAS},
    )
    if group.momentum is not None:
        group = replace(group, **{name: space.choose(draw, name) for name in _MOMENTUM_EXTRAS})
    group = replace(group, lr=0.0) if space.choose(draw, "zero_rate") else group
    return replace(group, clip=math.inf) if space.choose(draw, "unclipped") else group


def _draw_shape_to_factor(draw: st.DrawFn) -> Shape:
    """Also convolution kernels, and axes on both sides of the usual least length of 16."""
    match pick(draw, ("any", "any", "any", "kernel", "kernel", "long")):
        case "kernel":
            return tuple(between(draw, 1, 4) for _ in range(pick(draw, (3, 4))))
        case "long":
            return pick(draw, ((17, 17), (16, 17), (17, 15)))
    return draw_shape(draw)


@st.composite
def muon_cases(draw: st.DrawFn, space: Space) -> MuonCase:
    plan = _draw_plan(draw, space)
    # Each iteration magnifies bfloat16's rounding, so few of them give the tightest checks.
    groups = tuple(
        MuonGroup(
            **plan.draw_rates(draw),
            momentum=plan.number(pick(draw, (0.5, 0.95, 0.25, 0.0))),
            nesterov=not sometimes(draw, 9),
            coefficients=pick(
                draw, ((1.5, -0.5, 0.0), (1.875, -1.25, 0.375), (3.4445, -4.775, 2.0315))
            ),
            iterations=pick(draw, (0, 1, 1, 2, 3, 5, 5)),
            epsilon=pick(draw, (1e-7, 1e-7, 16 * plan.scale)),
            lr_rule="match_rms_adamw" if sometimes(draw, 3) else "original",
        )
        for _ in range(plan.groups)
    )
    run = _draw_run(draw, plan, _draw_matrix_shape, ("counting", "integers", "normal", "normal"))
    return MuonCase(**run, groups=groups)


def _draw_matrix_shape(draw: st.DrawFn) -> Shape:
    return pick(draw, (1, 2, 3, 4, 9)), pick(draw, (1, 2, 3, 4, 9))


def _draw_plan(draw: st.DrawFn, space: Space) -> _Plan:
    other: DType = "bfloat16" if space.dtype == "float32" else "float32"
    return _Plan(
        space=space,
        groups=pick(draw, (1, 1, 2, 2, 3)),
        scale=2.0 ** pick(draw, _FLOAT16_EXPONENTS if space.dtype == "float16" else _EXPONENTS),
        other_dtype=other if space.choose(draw, "mixed_dtypes") else None,
    )


def _draw_run(
    draw: st.DrawFn,
    plan: _Plan,
    draw_parameter_shape: Callable[[st.DrawFn], Shape],
    patterns: Sequence[str] = ("counting", "integers", "normal", "normal", "wide", "sparse"),
) -> dict[str, Any]:
    space = plan.space
    fill = draw_filler(draw, space.format, patterns)
    steps = pick(draw, _STEPS)
    count = max(plan.groups + between(draw, 0, 1), 2 if plan.other_dtype else 1)
    present = np.ones((count, steps), dtype=bool)
    if space.choose(draw, "missing_gradients"):
        present = fill.random.random((count, steps)) < 0.6
        # A backward pass needs something to differentiate.
        present[fill.random.integers(0, count, steps), np.arange(steps)] = True
    odd_one = between(draw, 0, count - 1) if plan.other_dtype else None
    weight_scale = pick(draw, (0.0, 1.0, 0.125))
    parameters = []
    for index in range(count):
        shape = draw_parameter_shape(draw)
        dtype = plan.other_dtype if index == odd_one else None
        held = FORMATS[dtype or space.dtype]
        gradients = (
            held.round(_gradient(fill, shape, plan)) if has else None for has in present[index]
        )
        parameters.append(
            Parameter(
                initial=held.round(fill(shape, weight_scale) + 0.0),
                gradients=tuple(gradients),
                group=index % plan.groups,
                dtype=dtype,
            )
        )
    factors = (1.0, 0.5, 0.25) if sometimes(draw, 3) else (1.0,)
    return {
        "dtype": space.dtype,
        "parameters": tuple(parameters),
        "schedule": tuple(factors[step % len(factors)] for step in range(steps)),
        "gradient_layout": space.choose(draw, "gradient_layout"),
        "weight_layout": space.choose(draw, "weight_layout"),
        "options": space.draw_options(draw),
    }


def _gradient(fill: Filler, shape: Shape, plan: _Plan) -> Array:
    # Steps differ in size, so that moments fall as well as rise.
    scale = plan.scale * (1.0 if fill.pattern == "counting" else 2.0 ** fill.random.integers(-2, 1))
    by_rank = fill((plan.space.world_size, *shape), scale)
    # Ranks agree in sign: an update jumps where a mean passes zero, and may then go either way.
    return np.asarray(np.copysign(by_rank, by_rank[0]))
