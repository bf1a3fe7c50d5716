"""GaLore's projector, and its AdamW and Adafactor."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from gradoracle.backends import Context
from gradoracle.backends.galore.importing import import_galore
from gradoracle.backends.kit.adafactor import FAIRSEQ_FACTS, STEP_OPTIONS, Fairseq
from gradoracle.backends.kit.optimizers import Dialect, run_steps, with_bases_as_witnesses
from gradoracle.backends.kit.tensors import snapshot, to_tensor
from gradoracle.cases import Observation, Variant
from gradoracle.cases.low_rank import (
    LowRankAdafactorCase,
    LowRankAdamCase,
    LowRankCase,
    LowRankStepsCase,
    Projection,
)

_galore = import_galore()
GaLoreProjector = _galore.galore_projector.GaLoreProjector

_TYPES = {"shorter": "std", "longer": "reverse_std", "both": "full"}
_WATCHED = "patched: `GaLoreProjector.project` is wrapped, to record what it returns"


def _settings(projection: Projection) -> dict[str, Any]:
    return {
        "rank": projection.rank,
        "update_proj_gap": projection.interval,
        "scale": projection.scale,
        "proj_type": _TYPES.get(projection.side, projection.side),
    }


def _basis(projector: Any, sides: tuple[str, ...]) -> dict[str, torch.Tensor]:
    """It keeps right vectors in rows."""
    held = projector.ortho_matrix
    pairs = zip(sides, held if len(sides) > 1 else [held], strict=True)
    return {f"basis/{side}": vectors if side == "left" else vectors.T for side, vectors in pairs}


def project(case: LowRankCase, context: Context) -> Observation:
    projector = GaLoreProjector(**_settings(case.projection))
    seen: dict[str, Any] = {}
    for step, values in enumerate(case.gradients):
        gradient = to_tensor(values, case.dtype, context, case.layout)
        projected = projector.project(gradient, case.first_step + step)
        found = _basis(projector, case.projection.sides(values.shape))
        found |= {"projected": projected, "restored": projector.project_back(projected)}
        seen |= {f"{name}/step{step}": snapshot(tensor) for name, tensor in found.items()}
    return with_bases_as_witnesses(seen)


class _Projecting(Dialect):
    def projection(self, projection: Projection) -> dict[str, Any]:
        return _settings(projection)

    def projected(self, state: dict[str, Any], sides: tuple[str, ...]) -> dict[str, Any]:
        projector = state["projector"]
        return {"projected": projector.last_projected} | _basis(projector, sides)


class _ProjectingAdafactor(_Projecting, Fairseq):
    pass


def _steps(
    build: Callable[..., Any], dialect: Dialect, case: LowRankStepsCase, context: Context
) -> Observation:
    real = GaLoreProjector.project

    def watched(projector: Any, *arguments: Any) -> Any:
        projected = real(projector, *arguments)
        projector.last_projected = projected.clone()
        return projected

    with patch.object(GaLoreProjector, "project", watched):
        seen = with_bases_as_witnesses(run_steps(build, case, context, dialect=dialect))
    return Observation(seen.outputs, seen.witnesses, notes=(_WATCHED,))


def adam(case: LowRankAdamCase, context: Context) -> Observation:
    build = partial(
        _galore.GaLoreAdamW, correct_bias=case.bias_correction, no_deprecation_warning=True
    )
    return _steps(build, _Projecting(), case, context)


def adafactor(case: LowRankAdafactorCase, context: Context) -> Observation:
    return _steps(_galore.GaLoreAdafactor, _ProjectingAdafactor(), case, context)


VARIANTS = (
    Variant(name="projector", operation="low_rank_projection", run=project),
    Variant(
        name="adamw",
        operation="low_rank_adam",
        run=adam,
        offers=("bias_correction",),
        conventions={"epsilon_place": "before-correction", "decay_place": "after"},
        options=STEP_OPTIONS,
    ),
    Variant(name="adafactor", operation="low_rank_adafactor", run=adafactor, **FAIRSEQ_FACTS),
)
