"""TRL's trainers, with every parameter judged."""

from collections.abc import Iterator
from dataclasses import replace

from gradoracle.backends.kit.autocast import under_autocast
from gradoracle.backends.trl.preferences import PREFERENCES
from gradoracle.backends.trl.supervised import SFT
from gradoracle.cases import Variant

_SLOW = dict.fromkeys(
    ("accumulation/model", "accumulation/preference"), "float32 runs the same code of TRL's"
)


def _in_each_precision(variant: Variant) -> Iterator[Variant]:
    yield replace(variant, dtypes=("float32",))
    yield replace(variant, dtypes=("bfloat16",), slow_for=_SLOW)
    yield under_autocast(variant, dtypes=("bfloat16",), cost="heavy", slow_for=_SLOW)


VARIANTS = (*_in_each_precision(SFT), *_in_each_precision(PREFERENCES))
