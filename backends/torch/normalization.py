"""`torch.optim`'s Adam, AdamW, Adafactor and Muon, in each of their implementations."""

from functools import partial
from typing import Any

import torch

from gradoracle.backends import Context
from gradoracle.backends.kit.optimizers import run_steps
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.kit.repeated import AS_GIVEN, Vectors
from gradoracle.cases import Only, Variant
from gradoracle.cases.normalization_steps import AdafactorCase, AdamCase, MuonCase
from gradoracle.errors import Unsupported


def adam_steps(
    form: str, case: AdamCase, context: Context, vectors: Vectors = AS_GIVEN
) -> dict[str, Any]:
    kind = torch.optim.AdamW if case.decoupled else torch.optim.Adam
    path = {"fused": True} if form == "fused" else {"foreach": form == "foreach"}
    build = partial(kind, amsgrad=case.amsgrad, maximize=case.maximize, **path)  # type: ignore[arg-type]
    try:
        return run_steps(build, case, context, vectors)
    except RuntimeError as error:
        if form == "fused" and "must have same dtype, device, and layout" in str(error):
            raise Unsupported("its CUDA kernel refuses tensors whose strides differ") from error
        raise


def adafactor_steps(form: str, case: AdafactorCase, context: Context) -> dict[str, Any]:
    build = partial(torch.optim.Adafactor, foreach=form == "foreach", maximize=case.maximize)
    return run_steps(build, case, context)


def muon_steps(case: MuonCase, context: Context) -> dict[str, Any]:
    return run_steps(torch.optim.Muon, case, context)


_RESUME = {"resume": (False, False, True)}
_OPTIONS = {**_RESUME, "tensor_lr": (False, False, False, True)}
_DENSE = {
    "gradient_layout": Only(("contiguous", "transposed"), "the CUDA kernel refuses a strided view")
}

VARIANTS = (
    *(
        Variant(
            name=form,
            operation="adam_steps",
            run=partial(adam_steps, form),
            # Adam's foreach form takes a tensor as its learning rate only in a CUDA graph.
            options=_RESUME if form == "foreach" else _OPTIONS,
            on_device={"cuda": {"limits": _DENSE}} if form == "fused" else {},
        )
        for form in ("single-tensor", "foreach", "fused")
    ),
    *(
        Variant(
            name=form,
            operation="adafactor_steps",
            run=partial(adafactor_steps, form),
            options=_OPTIONS,
        )
        for form in ("single-tensor", "foreach")
    ),
    Variant(
        name="single-tensor",
        operation="muon_steps",
        run=muon_steps,
        unsupported=unsupported_without(hasattr(torch.optim, "Muon"), "Muon"),
        options=_OPTIONS,
        conventions={"momentum_form": "average"},
    ),
)
