"""Mixed precision: autocast, with proof that it ran, and torch's default settings on a GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.protocol import Context
from gradoracle.cases import Case, Variant
from gradoracle.cases.facts import AUTOCAST_SUFFIX
from gradoracle.cases.shortcuts import GPU_DEFAULTS_SUFFIX, TORCH_GPU_DEFAULTS


def casting(case: Case, context: Context) -> Any:
    """`torch.autocast`, if the case asks for it."""
    if not case.autocast:
        return ExitStack()
    return torch.autocast(torch.device(context.device).type, torch_dtype(case.dtype))


@contextmanager
def confirming_products(model: nn.Module, case: Case) -> Iterator[None]:
    """Under autocast, the products of the model's layers must give the case's dtype.

    A library may still recompute them in float32 during the backward pass.
    """
    seen: set[torch.dtype] = set()

    def record(layer: Any, inputs: Any, output: torch.Tensor) -> None:
        # A router has a weight too, and gives several tensors.
        output = output[0] if isinstance(output, tuple) else output
        device = output.device.type
        # Under `vmap`, a float32 bias may be added after the product, which hides its dtype.
        hidden = output.dtype == torch.float32 and getattr(layer, "bias", None) is not None
        casts = hidden and torch.is_autocast_enabled(device)
        seen.add(torch.get_autocast_dtype(device) if casts else output.dtype)

    with ExitStack() as hooks:
        for module in model.modules() if case.autocast else ():
            if hasattr(module, "weight"):
                hooks.enter_context(module.register_forward_hook(record))
        yield
    if case.autocast and torch_dtype(case.dtype) not in seen:
        raise RuntimeError(f"autocast did not run: layers gave {sorted(map(str, seen))}")


def under_autocast(variant: Variant, **facts: Any) -> Variant:
    """The same variant with float32 weights. Its cases are few, since its twin has run many."""
    return replace(variant, **{"autocast": True, "cost": "medium", **facts})


def at_gpu_defaults(variant: Variant) -> Variant:
    """The same variant under the settings that torch has on a GPU until a user changes them."""
    return replace(
        variant,
        name=variant.name.removesuffix(AUTOCAST_SUFFIX) + GPU_DEFAULTS_SUFFIX,
        orders=(*variant.orders, *TORCH_GPU_DEFAULTS),
        dtypes=tuple(dtype for dtype in variant.dtypes if dtype != "float64"),
        unsupported={**variant.unsupported, "cpu": "these settings act on a GPU only"},
    )
