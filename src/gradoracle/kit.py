"""For adapters: a case as torch objects, and torch objects as outputs. See docs/adapters.md."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from gradoracle.backends import Context
from gradoracle.backends.kit import clipping, curvature, repeated, tiled
from gradoracle.backends.kit.influence import InfluenceModel
from gradoracle.backends.kit.language import Transformer
from gradoracle.backends.kit.loop import NO_SCALER, NO_SKIPPING, OWN_ACCUMULATION, OWN_PRECISION
from gradoracle.backends.kit.mesh_network import LoneLayer
from gradoracle.backends.kit.mesh_steps import MeshLoop
from gradoracle.backends.kit.model_training import ModelTraining
from gradoracle.backends.kit.optimizers import run_steps, with_bases_as_witnesses
from gradoracle.backends.kit.private import PrivateNetwork
from gradoracle.backends.kit.side_by_side import Layers, LayersCase
from gradoracle.backends.kit.tensors import snapshot, to_tensor
from gradoracle.backends.kit.training import TrainingCase, training
from gradoracle.cases import Case, Observation, Only, Scalar
from gradoracle.cases.clipping import NormClipCase, ValueClipCase
from gradoracle.cases.clipping_units import UnitClipCase
from gradoracle.cases.kfac_curvature import CurvatureCase
from gradoracle.cases.kfac_influence import InfluenceCase
from gradoracle.cases.low_rank import LowRankStepsCase
from gradoracle.cases.mesh_pieces import ParallelLayerCase
from gradoracle.cases.model_steps import SamplesCase
from gradoracle.cases.normalization_steps import OptimizerCase
from gradoracle.cases.private_steps import PrivateStepsCase
from gradoracle.cases.projection_sketches import TransformerCase
from gradoracle.cases.real_size import RepeatedAdamCase, RepeatedClipCase, RepeatedLossCase
from gradoracle.cases.tiling import LossCase, MlpCase

__all__ = [
    "PLAIN_TRAINING",
    "MeshLoop",
    "model",
    "model_training",
    "only",
    "outputs",
    "parameters",
    "run_optimizer",
    "run_tiled",
    "snapshot",
    "tensor",
    "training",
]


def tensor(
    values: ArrayLike | None, dtype: str, context: Context, layout: str = "contiguous"
) -> Any:
    """A new tensor on the rank's device, with the strides of `layout`. None stays None."""
    return None if values is None else to_tensor(values, dtype, context, layout)


def parameters(
    case: NormClipCase | ValueClipCase | UnitClipCase | RepeatedClipCase, context: Context
) -> list[torch.Tensor]:
    """Tensors that hold the case's gradients in `grad`, for a function that clips."""
    if not isinstance(case, RepeatedClipCase):
        return clipping.parameters(case, context)
    repeated.require_room(case, context, 24)
    return [clipping.holding(gradient) for gradient in repeated.gradients_of(case, context)]


def model(case: Case, context: Context) -> Any:
    """The case's model as a torch module, in its dtype and on the rank's device."""
    if isinstance(case, LayersCase):
        return Layers(case, context)
    if isinstance(case, TransformerCase):
        return Transformer(case, context)
    if isinstance(case, InfluenceCase):
        return InfluenceModel(case, context)
    if isinstance(case, PrivateStepsCase):
        return PrivateNetwork(case, context)
    if isinstance(case, CurvatureCase):
        return curvature.Branches(case, context)
    if isinstance(case, LossCase):
        return tiled.LossModel(case, context, _any_shape(tiled.LossModel.untiled))
    if isinstance(case, MlpCase):
        return tiled.MlpModel(case, context, tiled.Mlp.untiled)
    if isinstance(case, ParallelLayerCase):
        return LoneLayer(case, context)
    if isinstance(case, TrainingCase):
        return training(case, context).model
    raise TypeError(f"a {type(case).__name__} has no model; see `gradoracle new-adapter`")


def model_training(
    case: SamplesCase, context: Context, model: Any = None, anchor: Any = None
) -> ModelTraining:
    """What a trainer needs for any real `model`; by default, a small one in plain torch.

    `anchor` is the frozen reference of a preference objective. See docs/real-models.md.
    """
    return ModelTraining(case, context, model, anchor)


def outputs(
    name: str, tensors: Iterable[Any] | Mapping[str, Any], case: Case | None = None
) -> dict[str, Any]:
    """Copies of tensors as `name/p0`, `name/p1`, or by their keys as `name/l0/weight`.

    None is left out. Give a real-size case, and each tensor is folded back to its pattern.
    """
    if isinstance(case, RepeatedClipCase):
        return repeated.Vectors(case.axes).outputs(name, list(tensors))
    keyed = tensors if isinstance(tensors, Mapping) else {f"p{i}": t for i, t in enumerate(tensors)}
    present = {key.replace(".", "/"): each for key, each in keyed.items() if each is not None}
    return {f"{name}/{key}": snapshot(each) for key, each in present.items()}


def run_tiled(
    function: Callable[..., torch.Tensor],
    case: MlpCase | LossCase | RepeatedLossCase,
    context: Context,
    *,
    tile_size: int | Literal["all"] | None = None,
) -> Observation:
    """Every pass of a case, forward and backward, with `function` as the part that is tiled.

    It is `function(block, x)` for an MLP, and `function(model, hidden, labels, mask)` for a loss.
    If it does not cut `case.tiles` tiles, `tile_size` says how many tokens each of its own holds.
    """
    if isinstance(case, RepeatedLossCase):
        seen, tokens = (
            Observation(repeated.run_repeated_loss(function, case, context)),
            case.tokens.size,
        )
    elif isinstance(case, MlpCase) and case.dropout:
        seen, tokens = tiled.run_with_dropout(function, case, context), case.tokens
    else:
        seen, tokens = Observation(_tiled_step(function, case, context)), case.tokens
    if tile_size is None:
        return seen
    size = tokens if tile_size == "all" else min(tile_size, tokens)
    return Observation(seen.outputs, {**seen.witnesses, "tile_size": size})


def run_optimizer(
    build: Callable[..., Any], case: OptimizerCase | RepeatedAdamCase, context: Context
) -> Any:
    """Every step of a case. `build(groups, **defaults)` makes an optimizer like `torch.optim`'s."""
    if isinstance(case, RepeatedAdamCase):
        repeated.require_room(case, context, 32)
        return run_steps(build, case.pattern, context, repeated.Vectors(case.axes))
    seen = run_steps(build, case, context)
    return with_bases_as_witnesses(seen) if isinstance(case, LowRankStepsCase) else seen


def only(reason: str, **choices: Scalar | tuple[Scalar, ...]) -> dict[str, Only]:
    """`limits` that keep each choice to a value, or to a tuple of values, for one reason."""
    return {
        name: Only(values if isinstance(values, tuple) else (values,), reason)
        for name, values in choices.items()
    }


PLAIN_TRAINING = {
    "accumulate": NO_SCALER
    | OWN_ACCUMULATION
    | only(
        "it syncs once in a window, in the weights' dtype",
        early_sync=False,
        communication_dtype=None,
    ),
    "clipped_steps": NO_SCALER | NO_SKIPPING,
    "edited_steps": NO_SCALER | NO_SKIPPING,
    "network_steps": NO_SCALER
    | NO_SKIPPING
    | OWN_PRECISION
    | only("no loss scaler is in use", growing_scale=False),
}
"""By operation, the `limits` of a trainer with no loss scaler and no settings for its sums."""


def _tiled_step(function: Any, case: MlpCase | LossCase, context: Context) -> dict[str, Any]:
    network: tiled.TiledModel
    if isinstance(case, MlpCase):
        network = tiled.MlpModel(case, context, function)
    else:
        network = tiled.LossModel(case, context, _any_shape(function))
    network.register_forward_hook(lambda _, __, objective: objective * case.loss_scale)
    found = tiled.run_alone(network, case)
    for weight in network.parameters():
        if weight.grad is not None:
            weight.grad /= case.loss_scale * context.world_size
            if context.world_size > 1:
                dist.all_reduce(weight.grad)
    return found


def _any_shape(function: tiled.TileLoss) -> tiled.TileLoss:
    """A per-token loss may come back flat, as `cross_entropy` gives it."""

    def loss(owner: Any, hidden: Any, labels: Any, mask: Any) -> torch.Tensor:
        result = function(owner, hidden, labels, mask)
        is_flat = owner.case.reduction == "none" and result.shape == (labels.numel(),)
        return result.view(labels.shape) if is_flat else result

    return loss
