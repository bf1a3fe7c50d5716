"""The operations that a set can hold, and why it cannot hold the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradoracle.cases import Only
from gradoracle.names import DTYPES
from gradoracle.vectors import instructions as words


@dataclass(frozen=True)
class Exportable:
    instructions: tuple[str, ...]
    distributed: bool = False
    """Whether it has cases for several ranks."""
    limits: Mapping[str, Only] = field(default_factory=dict)
    dtypes: tuple[str, ...] = DTYPES
    """Fewer than all where a given tensor would not serve in the others."""


_SKETCH_LIMITS = {
    "seeded": Only((False,), "the set gives the matrices"),
    "reload": Only((False,), "how settings are saved is a library's own matter"),
    "storage": Only(("plain",), "a sketch does not depend on how a library stores its weights"),
}

EXPORTABLE = {
    "per_example_gradients": Exportable(words.PER_EXAMPLE),
    "sketch_gradients": Exportable(words.SKETCH, limits=_SKETCH_LIMITS),
    "normalize": Exportable(words.NORMALIZE),
    "convert_moments": Exportable(words.CONVERT_MOMENTS),
    "sketch_normalized": Exportable(words.SKETCH_NORMALIZED, limits=_SKETCH_LIMITS),
    "adam_steps": Exportable(words.ADAM, distributed=True),
    "adafactor_steps": Exportable(words.ADAFACTOR, distributed=True),
    "muon_steps": Exportable(words.MUON, distributed=True),
    "tiled_mlp": Exportable(words.TILED_MLP),
    "tiled_dropout": Exportable(words.TILED_DROPOUT),
    "tiled_mlp_step": Exportable(words.TILED_MLP, distributed=True),
    "tiled_loss": Exportable(words.TILED_LOSS),
    "tiled_loss_step": Exportable(words.TILED_LOSS, distributed=True),
    "clip_by_norm": Exportable(words.CLIP_BY_NORM),
    "clip_by_value": Exportable(words.CLIP_BY_VALUE),
    "clip_by_unit": Exportable(words.CLIP_BY_UNIT),
    "long_norm": Exportable(words.LONG_NORM),
    "clipped_steps": Exportable(words.CLIPPED_STEPS, distributed=True),
    "edited_steps": Exportable(words.CLIPPED_STEPS, distributed=True),
    "clip_per_example": Exportable(words.CLIP_PER_EXAMPLE),
    "kfac_curvature": Exportable(words.KFAC_CURVATURE),
    # Eigenvectors that are rounded to 16 bits are no longer orthonormal enough to count as such.
    "ekfac_curvature": Exportable(words.EKFAC_CURVATURE, dtypes=("float64", "float32")),
    "kfac_first_step": Exportable(words.KFAC_STEPS, distributed=True),
    "kfac_steps": Exportable(words.KFAC_STEPS, distributed=True),
    "accumulate": Exportable(words.ACCUMULATE, distributed=True),
}

_OWN_MODEL = "its expected values follow from the activations of the library's own model"
_OWN_BASIS = "its expected values follow from the basis that the library itself chooses"
_TOO_LARGE = "its tensors would take gigabytes"
_REASONS = {
    **{f"repeated_{name}": _TOO_LARGE for name in ("loss", "clip", "step", "adam")},
    "sketch_transformer": _OWN_MODEL,
    "sketch_normalized_transformer": _OWN_MODEL,
    "token_mean": _OWN_MODEL,
    "model_steps": _OWN_MODEL,
    "preference_steps": _OWN_MODEL,
    "projection_matrices": "it tests random draws, which have no expected values",
    "accumulate_over_loader": "its expected values follow from the order of the library's loader",
    "mesh_steps": "each of its steps is judged from the weights that the ranks then have",
    **dict.fromkeys(("parallel_layer", "parallel_loss"), "a set has no mesh to split it over"),
    **dict.fromkeys(
        ("low_rank_projection", "low_rank_adam", "low_rank_adafactor", "kfac_influence"), _OWN_BASIS
    ),
    "private_steps": "it tests a library's own loop; `clip_per_example` has its formula",
    "kfac_settings": "it tests which arguments a constructor refuses",
}


def why_not_exportable(operation: str) -> str:
    return _REASONS.get(operation, "it has no form as a vector")
