"""Plain torch code that holds a library's place in the adapters that `new-adapter` prints.

It is there to be replaced. It computes in float64, so it is slow, and it runs on one rank.
"""

from gradoracle.stand_ins.curvature import Curvature
from gradoracle.stand_ins.influence import Influence
from gradoracle.stand_ins.low_rank import LowRank, Projector
from gradoracle.stand_ins.preconditioner import Preconditioner
from gradoracle.stand_ins.sketches import Collector, normalized, random_matrix
from gradoracle.stand_ins.updates import Muon, clip_grad_norm_, clip_units_

__all__ = [
    "Collector",
    "Curvature",
    "Influence",
    "LowRank",
    "Muon",
    "Preconditioner",
    "Projector",
    "clip_grad_norm_",
    "clip_units_",
    "normalized",
    "random_matrix",
]
