"""The properties of the normalization family. docs/normalization.md states their requirements."""

from gradoracle.cases import normalization as operations
from gradoracle.conformance.properties import Property
from gradoracle.oracle.faults import optimizers as faults
from gradoracle.oracle.faults.ranges import CONVERSION_SUSPECTS
from gradoracle.oracle.faults.sketches import mean_of_each_head
from gradoracle.oracle.normalization import expect as oracle
from gradoracle.oracle.projection.expect import (
    expect_sketch_in_range,
    expect_sketches,
    expect_transformer,
)
from gradoracle.strategies import normalization as strategies
from gradoracle.strategies import normalization_steps as runs


def _update_and_state(update: str, *moments: str) -> dict[str, str]:
    return {"weight": update, "master": update} | dict.fromkeys(moments, "NORM-9")


PROPERTIES = (
    Property(
        id="normalization/normalizer",
        operation=operations.NORMALIZE,
        cases=strategies.normalize_cases,
        against=oracle.expect_normalized,
        requires={"weight": "NORM-1", "bias": "NORM-1", "again": "NORM-4"},
        effort=0.4,
    ),
    Property(
        id="normalization/conversion",
        operation=operations.CONVERT_MOMENTS,
        cases=strategies.conversion_cases,
        against=oracle.expect_conversion,
        requires=dict.fromkeys(("full", "row", "col", "bias"), "NORM-2"),
        evidence=("full", "row", "col"),
        keeps_dtype=("full", "row", "col"),
        effort=0.25,
    ),
    Property(
        id="normalization/sketch",
        operation=operations.SKETCH_NORMALIZED,
        cases=strategies.normalized_sketch_cases,
        against=expect_sketches,
        requires={"sketch": "NORM-3", "alone": "NORM-4", "batch": "NORM-4", "reloaded": "NORM-5"},
        evidence=("sketch",),
        suspects=(mean_of_each_head,),
    ),
    Property(
        id="normalization/transformer",
        operation=operations.SKETCH_NORMALIZED_TRANSFORMER,
        cases=strategies.normalized_transformer_cases,
        against=expect_transformer,
        requires={"sketch": "NORM-3", "batch": "NORM-4", "captured": "NORM-4"},
        evidence=("sketch",),
        suspects=(mean_of_each_head,),
        effort=0.7,
    ),
    Property(
        id="normalization/adam",
        operation=operations.ADAM_STEPS,
        cases=runs.adam_cases,
        against=oracle.expect_adam,
        requires=_update_and_state(
            "NORM-6", "first_moment", "second_moment", "largest_moment", "count"
        ),
        evidence=("weight", "master"),
        suspects=faults.ADAM_SUSPECTS,
        effort=0.6,
    ),
    Property(
        id="normalization/adafactor",
        operation=operations.ADAFACTOR_STEPS,
        cases=runs.adafactor_cases,
        against=oracle.expect_adafactor,
        requires=_update_and_state(
            "NORM-7", "row_moment", "col_moment", "second_moment", "first_moment", "count"
        ),
        stages=("first_moment", "row_moment"),
        evidence=("weight", "master"),
        suspects=faults.ADAFACTOR_SUSPECTS,
        effort=0.5,
    ),
    Property(
        id="normalization/muon",
        operation=operations.MUON_STEPS,
        cases=runs.muon_cases,
        against=oracle.expect_muon,
        requires=_update_and_state("NORM-8", "momentum"),
        evidence=("weight", "master"),
        suspects=faults.MUON_SUSPECTS,
        effort=0.5,
    ),
    Property(
        id="normalization/sketch-range",
        operation=operations.SKETCH_NORMALIZED,
        cases=strategies.sketch_range_cases,
        against=expect_sketch_in_range,
        requires={"sketch": "NORM-10"},
        level="range",
        dtypes=("float16",),
        effort=0.4,
    ),
    Property(
        id="normalization/conversion-range",
        operation=operations.CONVERT_MOMENTS,
        cases=strategies.conversion_range_cases,
        against=oracle.expect_conversion,
        requires=dict.fromkeys(("full", "row", "col", "bias"), "NORM-11"),
        level="range",
        evidence=("full", "row", "col"),
        suspects=CONVERSION_SUSPECTS,
        effort=0.15,
    ),
)
