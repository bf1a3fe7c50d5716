"""The Adafactor of transformers."""

from typing import Any

from transformers.optimization import Adafactor

from gradoracle.backends import Context
from gradoracle.backends.kit.adafactor import FAIRSEQ_FACTS, NO_MAXIMIZE, Fairseq
from gradoracle.backends.kit.optimizers import run_steps
from gradoracle.cases import Variant
from gradoracle.cases.normalization_steps import AdafactorCase


def adafactor_steps(case: AdafactorCase, context: Context) -> dict[str, Any]:
    return run_steps(Adafactor, case, context, dialect=Fairseq())


VARIANTS = (
    Variant(
        name="adafactor",
        operation="adafactor_steps",
        run=adafactor_steps,
        limits=NO_MAXIMIZE,
        **FAIRSEQ_FACTS,
    ),
)
