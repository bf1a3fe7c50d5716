"""The properties of the K-FAC family. docs/kfac.md states their requirements."""

from functools import partial

from gradoracle.cases import kfac as operations
from gradoracle.conformance.properties import Property
from gradoracle.oracle.faults import curvature as faults
from gradoracle.oracle.faults.influence import INFLUENCE_SUSPECTS
from gradoracle.oracle.kfac.curvature import expect_curvature
from gradoracle.oracle.kfac.influence import expect_influence
from gradoracle.oracle.kfac.settings import expect_settings
from gradoracle.oracle.kfac.steps import expect_steps
from gradoracle.strategies import kfac as strategies
from gradoracle.strategies.kfac_curvature import curvature_cases
from gradoracle.strategies.kfac_influence import influence_cases

_OPERATOR = {"product": "KFAC-3", "solve": "KFAC-4", "trace": "KFAC-5", "norm": "KFAC-5"}
_ESTIMATES = {"A": "KFAC-1", "G": "KFAC-2", "targets": "KFAC-2"}
_STEPS = {"grad": "KFAC-9", "A": "KFAC-7", "G": "KFAC-8", "plain": "KFAC-10"}

PROPERTIES = (
    Property(
        id="kfac/curvature",
        operation=operations.KFAC_CURVATURE,
        cases=curvature_cases,
        against=expect_curvature,
        requires=_OPERATOR | _ESTIMATES,
        evidence=("product", "solve"),
        keeps_dtype=("product", "solve"),
        suspects=faults.CURVATURE_SUSPECTS,
    ),
    Property(
        id="kfac/corrected-curvature",
        operation=operations.EKFAC_CURVATURE,
        cases=partial(curvature_cases, corrected=True),
        against=expect_curvature,
        requires=_OPERATOR | _ESTIMATES | {"eigenvalues": "KFAC-6", "basis": "KFAC-6"},
        evidence=("product", "solve"),
        keeps_dtype=("product", "solve"),
        suspects=faults.CURVATURE_SUSPECTS,
    ),
    Property(
        id="kfac/influence",
        operation=operations.KFAC_INFLUENCE,
        cases=influence_cases,
        against=expect_influence,
        requires={
            "score": "KFAC-15",
            **dict.fromkeys(("A", "G"), "KFAC-13"),
            **dict.fromkeys(("basis", "spectrum", "eigenvalues"), "KFAC-14"),
        },
        evidence=("score",),
        stages=("A", "G", "spectrum", "eigenvalues"),
        suspects=INFLUENCE_SUSPECTS,
        effort=2.0,
    ),
    Property(
        id="kfac/first-step",
        operation=operations.KFAC_FIRST_STEP,
        cases=strategies.first_step_cases,
        against=expect_steps,
        requires=_STEPS,
        evidence=("grad",),
        keeps_dtype=("grad",),
        suspects=faults.STEP_SUSPECTS,
    ),
    Property(
        id="kfac/steps",
        operation=operations.KFAC_STEPS,
        cases=strategies.program_cases,
        effort=1.25,
        against=expect_steps,
        requires=_STEPS,
        evidence=("grad",),
        keeps_dtype=("grad",),
        suspects=faults.STEP_SUSPECTS,
    ),
    Property(
        id="kfac/settings",
        operation=operations.KFAC_SETTINGS,
        cases=strategies.settings_cases,
        against=expect_settings,
        requires={"accepted": "KFAC-11", "refused": "KFAC-12"},
        dtypes=("float32",),
        effort=1.5,
    ),
)
