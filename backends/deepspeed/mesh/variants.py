"""Every variant on a mesh."""

from gradoracle.backends.deepspeed.mesh.autotp import AUTOTP, AUTOTP_EDGES
from gradoracle.backends.deepspeed.mesh.experts import EXPERTS
from gradoracle.backends.deepspeed.mesh.pieces import PIECE_VARIANTS
from gradoracle.backends.deepspeed.mesh.pipeline import PIPELINE, PIPELINE_EDGES
from gradoracle.backends.deepspeed.mesh.ulysses import ULYSSES, ULYSSES_IN_TRANSFORMERS

_LAYOUTS = (
    PIPELINE,
    PIPELINE_EDGES,
    EXPERTS,
    AUTOTP,
    AUTOTP_EDGES,
    ULYSSES,
    ULYSSES_IN_TRANSFORMERS,
)
MESH_VARIANTS = (*(each for layout in _LAYOUTS for each in layout.variants()), *PIECE_VARIANTS)
