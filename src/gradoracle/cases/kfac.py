"""The operations of the K-FAC family. docs/operations/kfac.md has each one's outputs."""

from gradoracle.cases.case import Scalar
from gradoracle.cases.facts import Convention, Operation
from gradoracle.cases.kfac_curvature import CurvatureCase
from gradoracle.cases.kfac_influence import InfluenceCase
from gradoracle.cases.kfac_settings import SettingsCase
from gradoracle.cases.kfac_steps import KfacStepsCase

_Choices = dict[str, tuple[Scalar, ...]]

_DECOMPOSE = {"decompose": "float32"}
_LAYERS: _Choices = {"layer": ("linear", "conv2d"), "grouped": (False, True)}
_CURVATURE: _Choices = {
    **_LAYERS,
    "loss": ("squared-error", "cross-entropy", "binary-cross-entropy"),
    "sharing": ("expand", "reduce"),
}
_FISHERS = ("empirical", "empirical", "exact", "exact", "sampled", "sampled")

_STEP_CHOICES: _Choices = {
    **_LAYERS,
    "method": ("eigen-product", "eigen", "inverse"),
    "factor_dtype": (None,) * 7 + ("float32", "float32", "float64", "bfloat16", "float16"),
    "inverse_dtype": ("float32",) * 7 + ("float64", "bfloat16", "float16"),
}
_STEP_CONVENTIONS = {
    "convolution_scale": Convention(
        ("rows", "rows-and-positions-squared"),
        {"rows-and-positions-squared": "a convolution's A and G are each also divided by S²"},
    ),
    "history_start": Convention(("identity", "first-batch")),
    "unpaired_forward": Convention(
        ("ignored", "counted", "microbatch"),
        {
            "counted": "a training-mode forward pass with no backward pass counts in A",
            "microbatch": "a training-mode forward pass with no backward pass counts in A, and as "
            "a microbatch where hooks update the factors",
        },
    ),
}
_STEP_ORDERS = {"one-triangle": "only the upper triangle of an inverse is sent to other ranks"}

KFAC_CURVATURE = Operation(
    name="kfac_curvature",
    case_type=CurvatureCase,
    choices={
        **_CURVATURE,
        "fisher": (*_FISHERS, "identity"),
        "damping_rule": ("exact", "factored", "pi", None),
    },
    formats=_DECOMPOSE,
)
EKFAC_CURVATURE = Operation(
    name="ekfac_curvature",
    case_type=CurvatureCase,
    choices={**_CURVATURE, "fisher": _FISHERS, "damping_rule": ("exact", "exact", "exact", None)},
    conventions={
        "grouped_correction": Convention(
            ("own-group", "averaged"),
            {"averaged": "a grouped convolution's eigenvalues use patches averaged over groups"},
        )
    },
    formats=_DECOMPOSE,
    orders={"squares-expanded": "a corrected eigenvalue's square is expanded over positions"},
)
KFAC_FIRST_STEP = Operation(
    name="kfac_first_step",
    case_type=KfacStepsCase,
    choices=_STEP_CHOICES,
    conventions=_STEP_CONVENTIONS,
    orders=_STEP_ORDERS,
    formats=_DECOMPOSE,
)
KFAC_STEPS = Operation(
    name="kfac_steps",
    case_type=KfacStepsCase,
    choices=_STEP_CHOICES,
    conventions=_STEP_CONVENTIONS,
    orders=_STEP_ORDERS,
    formats=_DECOMPOSE,
)
KFAC_SETTINGS = Operation(name="kfac_settings", case_type=SettingsCase)
KFAC_INFLUENCE = Operation(
    name="kfac_influence",
    case_type=InfluenceCase,
    choices={
        **_LAYERS,
        "approximation": ("ekfac", "ekfac", "kfac", "kfac", "diagonal", "identity"),
        "score": ("pairwise", "pairwise", "pairwise", "self", "self-measured"),
        "calls": (1, 1, 1, 1, 2, 3),
        "masked": (False, False, True),
        "gradient_factor": (1.0, 1.0, 0.5),
        "per_module": (False, True),
        "per_token": (False, False, False, False, True),
        "summed_queries": (False, False, False, True),
        "summed_examples": (False, False, False, True),
        "query_rank": (None, None, None, 1, 2),
    },
    conventions={
        "grouped_gradient": Convention(
            ("own-group", "averaged"),
            {"averaged": "a grouped convolution's gradients use patches averaged over groups"},
        )
    },
    formats=_DECOMPOSE,
)

OPERATIONS = (
    KFAC_CURVATURE,
    EKFAC_CURVATURE,
    KFAC_FIRST_STEP,
    KFAC_STEPS,
    KFAC_SETTINGS,
    KFAC_INFLUENCE,
)
