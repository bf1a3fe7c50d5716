"""The ways in which users hand a loss to Opacus."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from opacus.utils import fast_gradient_clipping_utils as two_passes
from torch import Tensor

from gradoracle.backends.kit.releases import limit_without
from gradoracle.cases import Scalar
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.private_steps import PrivateStepsCase

_WRAPPER: Any = getattr(two_passes, "DPLossFastGradientClipping", None)
WRAPS_LOSS = _WRAPPER is not None
"""Before that, users called `double_backward`, whose first pass is always of the mean loss."""
_TAKES_SHAPE = WRAPS_LOSS and "shape" in signature(_WRAPPER.__call__).parameters
_CALCULATES = hasattr(getattr(two_passes, "DPTensorFastGradientClipping", None), "__mul__")

# Each gives the weight times the loss, but for a constant.
_ARITHMETIC: dict[Scalar, Callable[[Callable[[], Any], float], Any]] = {
    "times": lambda loss, weight: loss() * weight,
    "divided": lambda loss, weight: loss() / (1 / weight),
    "two-losses": lambda loss, weight: weight / 2 * loss() + loss() * (weight / 2),
    "difference": lambda loss, weight: loss() * (weight / 2) - loss() * (-weight / 2) - 1,
    "negated": lambda loss, weight: 1 + (1 - (-loss()) * weight),
}

CRITERION_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "ignore_index": (IGNORED_LABEL, IGNORED_LABEL, -1),
    "target_by_keyword": (False, False, True),
}
ARITHMETIC_OPTIONS = {"arithmetic": (None, None, *_ARITHMETIC)} if _CALCULATES else {}
CRITERION_LIMITS = {
    **limit_without(_TAKES_SHAPE or not WRAPS_LOSS, "loss over tokens", token_loss=(False,)),
    **limit_without(_CALCULATES or not WRAPS_LOSS, "arithmetic on a loss", loss_weight=(1.0,)),
}


def ignore_index(case: PrivateStepsCase) -> Any:
    return case.options.get("ignore_index", IGNORED_LABEL)


def criterion_loss(criterion: Any, logits: Tensor, labels: Tensor, case: PrivateStepsCase) -> Any:
    """What a criterion that `make_private` has wrapped gives, with the case's weight."""
    target = labels.flatten().masked_fill(labels.flatten() == IGNORED_LABEL, ignore_index(case))
    named: dict[str, Any] = {"shape": logits.shape} if labels.shape[1] > 1 else {}

    def loss() -> Any:
        if case.options.get("target_by_keyword"):
            return criterion(logits.flatten(0, 1), target=target, **named)
        return criterion(logits.flatten(0, 1), target, **named)

    arithmetic = case.options.get("arithmetic") if _CALCULATES else None
    if arithmetic is None and case.loss_weight == 1:
        return loss()
    return _ARITHMETIC[arithmetic or "times"](loss, case.loss_weight)
