"""The operations of the clipping family."""

from gradoracle.conformance.reference import Description

_CLIPPED = {"grad/p0": "Each gradient that is not None, clipped, by its position"}
_STEPS = {
    "gradient/step0/p0": "With `inspect`: the unscaled average, before clipping",
    "norm/step0": "When clipping by norm",
    "grad/step0/p0": "The gradient after clipping",
    "skipped/step0": "Whether the step was skipped",
    "weight/step0/p0": "The weight after the step",
}

OPERATIONS = {
    "clip_by_norm": Description(
        "Clips a list of gradients by their global norm.", {"norm": "Before clipping", **_CLIPPED}
    ),
    "clip_by_value": Description("Clips each element of a list of gradients.", _CLIPPED),
    "clip_by_unit": Description(
        "Clips the gradient of each unit by the norm of that unit's weight (adaptive gradient "
        "clipping).",
        {**_CLIPPED, "weight/p0": "Each weight afterwards"},
    ),
    "long_norm": Description("Takes the norm of one very long gradient.", {"norm": "A number"}),
    "clipped_steps": Description(
        "Trains with clipping. The model's loss is Σ ⟨wᵢ, gᵢ⟩, so the case prescribes each rank's "
        "gradient. Weights start at zero, and the optimizer is plain SGD, which hides no constant "
        "factor.",
        _STEPS,
    ),
    "edited_steps": Description(
        "As `clipped_steps`, but makes the case's `edit` before it clips.",
        {**_STEPS, "edited/step0/p0": "With `inspect`: the gradient after the edit"},
    ),
    "clip_per_example": Description(
        "Clips each example's gradient and sums them, with no noise.",
        {"grad/p0": "Each parameter's result, a layer's weight before its bias"},
    ),
    "private_steps": Description(
        "Takes steps of DP-SGD on a network, with no noise. An example's loss is the "
        "cross-entropy of its labelled tokens. The weights stay as they are.",
        {
            "grad/step0/head.weight": "The gradient with which the optimizer updates",
            "updates/step0": "How many updates it made for this batch",
            "limit/step0": "With `adaptation`: the limit after the step",
        },
    ),
}

CHOICES = {
    "other_norm": "A further p. At p = 1 a missing power or root does not show",
    "unused": "Where a forward pass leaves a parameter out",
    "non_finite": "What one element of one rank's gradient becomes",
    "layer": "The kind of each layer",
    "passes": "Whether the batch goes through at once, as accumulated batches or as virtual steps",
    "batch_sizes": "Of the ranks' batches",
    "split_batches": "Whether there is a `physical_batch_size`",
    "token_loss": "Whether an example has several tokens",
    "limit_rule": "Whether there is a `limit_decay` or an `adaptation`",
}
CONVENTIONS = {
    "epsilon": "The ε that is added to the norm",
    "least_gradient_norm": "δ, a floor on the norm by which a clipped unit is divided",
    "example_norm": "`gram` is an older spelling of the evaluation order `norm-by-gram`",
}
