"""Dividing a gradient by the root of second moments, alone or as an optimizer's update."""

from gradoracle.oracle.normalization.adafactor import AdafactorForm, adafactor_step
from gradoracle.oracle.normalization.moments import (
    Epsilons,
    adafactor_factors,
    expand_moments,
    factor_moments,
    normalize_adafactor,
    normalize_adam,
    normalize_bias,
    normalize_weight,
)
from gradoracle.oracle.normalization.optimizers import (
    adam_step,
    muon_step,
    orthogonalize,
)

__all__ = [
    "AdafactorForm",
    "Epsilons",
    "adafactor_factors",
    "adafactor_step",
    "adam_step",
    "expand_moments",
    "factor_moments",
    "muon_step",
    "normalize_adafactor",
    "normalize_adam",
    "normalize_bias",
    "normalize_weight",
    "orthogonalize",
]
