"""The properties of the projection family. docs/projection.md states their requirements."""

from gradoracle.cases import low_rank
from gradoracle.cases import projection as operations
from gradoracle.conformance.properties import Property
from gradoracle.oracle.faults.examples import PER_EXAMPLE_SUSPECTS
from gradoracle.oracle.faults.optimizers import LOW_RANK_ADAFACTOR_SUSPECTS
from gradoracle.oracle.faults.sketches import mean_over_batch, read_as_linear
from gradoracle.oracle.projection import low_rank_steps
from gradoracle.oracle.projection.expect import (
    expect_per_example,
    expect_sketches,
    expect_transformer,
)
from gradoracle.oracle.projection.matrices import expect_matrices
from gradoracle.strategies import low_rank as low_rank_strategies
from gradoracle.strategies import projection as strategies

_LOW_RANK_STEPS = {
    **dict.fromkeys(("weight", "master", "count", "first_moment", "second_moment"), "PROJ-12"),
    "basis": "PROJ-11",
    "projected": "PROJ-10",
}

PROPERTIES = (
    Property(
        id="projection/per-example",
        operation=operations.PER_EXAMPLE_GRADIENTS,
        cases=strategies.per_example_cases,
        against=expect_per_example,
        requires={"grad": "PROJ-1", "batch": "PROJ-2", "alone": "PROJ-3"},
        evidence=("grad",),
        keeps_dtype=("grad",),
        suspects=PER_EXAMPLE_SUSPECTS,
    ),
    Property(
        id="projection/sketch",
        operation=operations.SKETCH_GRADIENTS,
        cases=strategies.sketch_cases,
        against=expect_sketches,
        requires={"sketch": "PROJ-4", "batch": "PROJ-2", "alone": "PROJ-3", "reloaded": "PROJ-5"},
        evidence=("sketch",),
        suspects=(read_as_linear,),
    ),
    Property(
        id="projection/transformer",
        operation=operations.SKETCH_TRANSFORMER,
        cases=strategies.transformer_cases,
        against=expect_transformer,
        requires={
            "sketch": "PROJ-4",
            "batch": "PROJ-2",
            "captured": "PROJ-2",
            "loss_gradient": "PROJ-20",
        },
        evidence=("sketch",),
        suspects=(mean_over_batch,),
        effort=0.7,
    ),
    Property(
        id="projection/matrices",
        operation=operations.PROJECTION_MATRICES,
        cases=strategies.matrices_cases,
        against=expect_matrices,
        requires={
            "scale": "PROJ-6",
            "entries": "PROJ-7",
            "repeated": "PROJ-8",
            "independence": "PROJ-9",
        },
        keeps_dtype=("repeated",),
    ),
    Property(
        id="projection/low-rank",
        operation=low_rank.LOW_RANK_PROJECTION,
        cases=low_rank_strategies.low_rank_cases,
        against=low_rank_steps.expect_low_rank,
        requires={"restored": "PROJ-10", "projected": "PROJ-10", "basis": "PROJ-11"},
        evidence=("restored",),
        keeps_dtype=("projected", "restored"),
        stages=("projected",),
        effort=0.7,
    ),
    Property(
        id="projection/low-rank-adam",
        operation=low_rank.LOW_RANK_ADAM,
        cases=low_rank_strategies.low_rank_adam_cases,
        against=low_rank_steps.expect_low_rank_adam,
        requires=_LOW_RANK_STEPS,
        evidence=("weight", "master"),
        stages=("projected",),
        effort=0.3,
    ),
    Property(
        id="projection/low-rank-adafactor",
        operation=low_rank.LOW_RANK_ADAFACTOR,
        cases=low_rank_strategies.low_rank_adafactor_cases,
        against=low_rank_steps.expect_low_rank_adafactor,
        requires=_LOW_RANK_STEPS,
        evidence=("weight", "master"),
        stages=("projected", "first_moment"),
        suspects=LOW_RANK_ADAFACTOR_SUSPECTS,
        effort=0.3,
    ),
)
