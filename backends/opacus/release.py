"""What earlier releases of Opacus do otherwise."""

import opacus
from packaging.version import Version

_RELEASE = Version(Version(opacus.__version__).base_version)

ADAPTS_WITHOUT_NOISE = Version("1.5.4") <= _RELEASE
"""Before, making the adaptive optimizer divided by the noise multiplier."""
HOOKS_MIX_DTYPES = Version("1.6") <= _RELEASE
"""Before, its samplers were not written for autocast."""
PER_LAYER_NEEDS_DDP = hasattr(opacus.optimizers, "DistributedPerLayerOptimizer")
"""That optimizer clips in the backward pass, and leaves the reduction to torch's DDP."""
