"""The properties that judge every parameter of a real model."""

from functools import partial

from gradoracle.cases.model_steps import MODEL_STEPS
from gradoracle.cases.preference_steps import PREFERENCE_STEPS
from gradoracle.conformance.properties import Property
from gradoracle.oracle.accumulation.models import expect_model_steps
from gradoracle.oracle.faults.models import MODEL_SUSPECTS
from gradoracle.strategies.model_steps import model_cases, preference_cases

_property = partial(
    Property,
    against=expect_model_steps,
    evidence=("gradient",),
    stages=("gradient", "norm", "weight"),
    suspects=MODEL_SUSPECTS,
    # The reference is itself in float64, and has no finer format to measure its rounding by.
    dtypes=("float32", "bfloat16", "float16"),
)
_OF_THE_LOOP = {"weight": "ACC-3", "samples": "ACC-6"}

MODEL_PROPERTIES = (
    _property(
        id="accumulation/model",
        operation=MODEL_STEPS,
        cases=model_cases,
        requires={"gradient": "ACC-40", "norm": "ACC-40", **_OF_THE_LOOP},
    ),
    _property(
        id="accumulation/preference",
        operation=PREFERENCE_STEPS,
        cases=preference_cases,
        requires={"gradient": "ACC-41", "norm": "ACC-41", **_OF_THE_LOOP},
    ),
)
