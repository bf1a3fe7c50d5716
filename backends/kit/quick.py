"""Keeping the quick profile short."""

from collections.abc import Iterator
from dataclasses import replace

from gradoracle.cases import Variant

_REASON = "the quick profile runs this loop in another dtype"


def quick_in(variant: Variant, properties: tuple[str, ...], *dtypes: str) -> Iterator[Variant]:
    """For a loop that does the same in every dtype: `quick` runs its properties in these only."""
    if quick := tuple(dtype for dtype in variant.dtypes if dtype in dtypes):
        yield replace(variant, dtypes=quick)
    if others := tuple(dtype for dtype in variant.dtypes if dtype not in dtypes):
        yield replace(variant, dtypes=others, slow_for=dict.fromkeys(properties, _REASON))
