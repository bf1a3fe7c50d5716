"""The operations in which an optimizer takes steps. docs/operations/normalization.md has them."""

from gradoracle.cases.case import Scalar
from gradoracle.cases.facts import Convention, Operation
from gradoracle.cases.normalization_steps import AdafactorCase, AdamCase, MuonCase

STEP_CHOICES: dict[str, tuple[Scalar, ...]] = {
    "gradient_layout": ("contiguous",) * 16 + ("transposed", "strided"),
    "weight_layout": ("contiguous",) * 15 + ("transposed",),
    "mixed_dtypes": (False, False, False, True),
    "missing_gradients": (False, True),
}
STEP_CONVENTIONS = {
    "missing_gradient": Convention(
        ("skip", "zero"),
        {"zero": "a parameter without a gradient is stepped as if its gradient were zero"},
    ),
    "master_weights": Convention((False, True)),
}
STEP_FORMATS = {"state": "cell", "communicate": "cell"}
_MAXIMIZE = {"maximize": (False, False, False, True)}

ADAM_STEPS = Operation(
    name="adam_steps",
    case_type=AdamCase,
    choices={
        **STEP_CHOICES,
        **_MAXIMIZE,
        "decoupled": (False, True),
        "amsgrad": (False, False, True),
    },
    conventions={
        **STEP_CONVENTIONS,
        "epsilon_place": Convention(("outside-root", "inside-root", "before-correction")),
    },
    formats=STEP_FORMATS,
)
ADAFACTOR_STEPS = Operation(
    name="adafactor_steps",
    case_type=AdafactorCase,
    choices={**STEP_CHOICES, **_MAXIMIZE},
    extras={
        "zero_rate": (False,) * 9 + (True,),
        "step_rule": ("given", "given", "given", "relative", "warmup"),
        "scale_parameter": (True, False),
        "momentum": (None, 0.5, 0.9),
        "momentum_dtype": (None, None, "bfloat16", "float16"),
        "cautious": (False, False, True),
        "least_factored": (0, 1, 2, 3, 16),
        "decay_offset": (0, 0, 2),
        "largest_decay": (1.0, 0.999, 0.5),
        "unclipped": (False, False, True),
        "unscaled_decay": (False, False, True),
        "corrected_decay": (False, False, True),
    },
    conventions={
        **STEP_CONVENTIONS,
        "epsilon_use": Convention(("floor", "added")),
        "default_epsilon": Convention(("machine", "tiny", "tiny-unless-float16")),
        "given_rate": Convention(("capped", "scaled", "plain")),
        "decay_rate": Convention(("lr", "step-size")),
        "momentum_of": Convention(("step", "direction")),
        "factored_axes": Convention(("last", "first-or-last", "longest")),
    },
    formats=STEP_FORMATS,
)
MUON_STEPS = Operation(
    name="muon_steps",
    case_type=MuonCase,
    choices=STEP_CHOICES,
    conventions={**STEP_CONVENTIONS, "momentum_form": Convention(("sum", "average"))},
    formats={**STEP_FORMATS, "orthogonalize": "bfloat16"},
)
