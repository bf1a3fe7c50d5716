"""Parameters for a function that clips."""

from typing import Any

import torch

from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.protocol import Context
from gradoracle.cases import Case
from gradoracle.cases.clipping import NormClipCase, ValueClipCase
from gradoracle.cases.clipping_units import UnitClipCase


def parameters(
    case: NormClipCase | ValueClipCase | UnitClipCase, context: Context
) -> list[torch.Tensor]:
    """Tensors that hold the case's gradients in `grad`."""
    if isinstance(case, UnitClipCase):
        found = [to_tensor(weight, case.dtype, context, case.layout) for weight in case.weights]
    else:
        found = [to_tensor([0.0], case.dtype, context) for _ in case.gradients]
    for index, values in case.present.items():
        gradient = to_tensor(values, case.dtype, context, case.layout)
        if isinstance(case, UnitClipCase):
            found[index].grad = gradient
        else:
            found[index] = holding(gradient)
    return found


def holding(gradient: torch.Tensor) -> torch.Tensor:
    """A parameter of zeros with this gradient."""
    parameter = torch.zeros_like(gradient)
    parameter.grad = gradient
    return parameter


def as_given(tensors: list[torch.Tensor], case: Case) -> Any:
    """With the option `lazy_parameters`, a lone tensor or a generator in place of the list."""
    if not case.options.get("lazy_parameters"):
        return tensors
    return tensors[0] if len(tensors) == 1 else (tensor for tensor in tensors)
