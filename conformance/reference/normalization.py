"""The operations of the normalization family, which holds the optimizers too."""

from dataclasses import replace

from gradoracle.conformance.reference import Description, optimizers, projection

_TRANSFORMER = projection.OPERATIONS["sketch_transformer"]
_WEIGHTS = {
    "weight/step0/p1": "A parameter after a step",
    "master/step0/p1": "Its master copy, under the convention `master_weights`",
}
_COUNT = {"count/p1": "How many steps the parameter has taken by the end"}
_NO_MOMENTS = "A parameter has no moments before its first step."

OPERATIONS = {
    "normalize": Description(
        "Divides gradients by the root of an optimizer's second moments.",
        {
            "weight, bias": "The normalized gradients",
            "again/weight, again/bias": "The same, from a second call of the same normalizer",
        },
    ),
    "convert_moments": Description(
        "Factors Adam's moments, or expands Adafactor's.",
        {
            "row, col": "From full moments",
            "full": "From factored moments",
            "bias": "The bias's moments, unchanged",
        },
    ),
    "sketch_normalized": replace(
        projection.OPERATIONS["sketch_gradients"],
        task="As `sketch_gradients`, but a layer's `moments` first normalize its gradient.",
    ),
    "sketch_normalized_transformer": Description(
        "As `sketch_transformer`, with a `normalizer`. The adapter draws the moments, in float32 "
        "or in a float64 cell's dtype.",
        _TRANSFORMER.outputs,
        {
            **_TRANSFORMER.witnesses,
            "moments/l0": "Adam's",
            "row_moments/l0, col_moments/l0": "Adafactor's",
            "bias_moments/l0": "Those of a bias",
        },
    ),
    "adam_steps": Description(
        f"Runs the optimizer Adam or AdamW on given gradients. {_NO_MOMENTS}",
        {
            **_WEIGHTS,
            "first_moment/step0/p1, second_moment/step0/p1": "m and v",
            "largest_moment/step0/p1": "Under AMSGrad, the largest v so far",
            **_COUNT,
        },
    ),
    "adafactor_steps": Description(
        f"Runs the optimizer Adafactor on given gradients. {_NO_MOMENTS}",
        {
            **_WEIGHTS,
            "row_moment/step0/p1, col_moment/step0/p1": "r and c, each without the axis over "
            "which it is a mean",
            "second_moment/step0/p1": "V, where it is not factored",
            "first_moment/step0/p1": "With `momentum`: its running mean",
            **_COUNT,
        },
    ),
    "muon_steps": Description(
        f"Runs the optimizer Muon on given gradients. {_NO_MOMENTS}",
        {**_WEIGHTS, "momentum/step0/p1": "The buffer B"},
    ),
}

CHOICES = {
    **projection.CHOICES,
    "normalizer": "Whose moments they are",
    **optimizers.CHOICES,
}
CONVENTIONS = {
    "adam_epsilon": "The ε of Adam's normalizer, where the case gives none",
    "adam_epsilon_place": "√V + ε, or √(V + ε)",
    "adafactor_epsilon": "Added to r and to c, where the case gives no ε",
    "adafactor_bias_epsilon": "Added to a bias's moments, where the case gives no ε",
    **optimizers.CONVENTIONS,
}
