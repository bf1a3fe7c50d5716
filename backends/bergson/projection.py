"""bergson's collectors and projection matrices."""

from gradoracle.backends import Context
from gradoracle.backends.bergson import collecting, release, transformer
from gradoracle.backends.bergson.processor import build_processor, matrix
from gradoracle.backends.kit.releases import limit_without
from gradoracle.cases import Observation, Variant
from gradoracle.cases.projection import MatricesCase


def projection_matrices(case: MatricesCase, context: Context) -> Observation:
    def draw() -> dict[str, object]:
        drawn: dict[str, object] = {}
        for name, (_, width) in case.shapes.items():
            side, layer, number = name.split("/")
            processor = build_processor(case, case.projections[int(number.removeprefix("s"))])
            # Named as in a real model, where layers differ only in the middle of their names.
            module = f"layers.{layer.removeprefix('l')}.mlp.up_proj"
            drawn[name] = matrix(processor, module, side, width, case.dtype, context)
        return drawn

    first = draw()
    return Observation({f"repeated/{name}": again for name, again in draw().items()}, first)


_STORAGE = limit_without(release.EXPERT_LINEAR, "fused experts", storage=("plain", "transposed"))

VARIANTS = (
    release.collector_variant(
        operation="sketch_gradients",
        run=collecting.sketch,
        limits=release.LIMITS | _STORAGE,
        options={**collecting.OPTIONS, "second_dtype": (False,) * 39 + (True,)},
    ),
    release.collector_variant(
        operation="sketch_transformer",
        run=transformer.sketch,
        offers=(
            "judged_loss",
            *["log_odds"] * release.LOG_ODDS,
            *["smoothed_loss"] * release.SMOOTHING,
        ),
        options=transformer.OPTIONS,
        cost="medium",
    ),
    Variant(
        name="collector",
        operation="projection_matrices",
        run=projection_matrices,
        limits=release.MATRIX_LIMITS,
        cost="medium",
    ),
)
