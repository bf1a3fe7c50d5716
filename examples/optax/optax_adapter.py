"""An adapter that uses no torch: optax's clipping, on JAX.

pip install optax
gradoracle run --backend examples/optax/optax_adapter.py:Optax --known examples/optax/known.toml
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradoracle import Context, Only, Variant
from gradoracle.cases.clipping import NormClipCase, ValueClipCase

jax.config.update("jax_enable_x64", True)


class Optax:
    name = "optax"
    version = optax.__version__
    # Heavy, because JAX compiles each operation again for each new shape.
    variants = (
        Variant(
            name="transform",
            operation="clip_by_norm",
            conventions={"epsilon": 0.0},
            limits={"norm_type": Only((2.0,), "optax clips by the 2-norm only")},
            cost="heavy",
        ),
        Variant(name="transform", operation="clip_by_value", cost="heavy"),
    )

    def clip_by_norm(self, case: NormClipCase, context: Context) -> dict[str, Any]:
        gradients = _gradients(case)
        clipped = _apply(optax.clip_by_global_norm(case.max_norm), gradients)
        return {"norm": optax.tree.norm(gradients), **clipped}

    def clip_by_value(self, case: ValueClipCase, context: Context) -> dict[str, Any]:
        return _apply(optax.clip(case.limit), _gradients(case))


def _gradients(case: NormClipCase | ValueClipCase) -> dict[str, Any]:
    return {f"grad/p{i}": jnp.asarray(values, case.dtype) for i, values in case.present.items()}


def _apply(transform: optax.GradientTransformation, gradients: dict[str, Any]) -> dict[str, Any]:
    updates, _ = transform.update(gradients, transform.init(gradients))
    return dict(updates)
