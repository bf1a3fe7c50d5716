"""The operations that judge every parameter of a real model."""

from gradoracle.conformance.reference import Description, accumulation

_OUTPUTS = {
    "gradient/update0/NAME": "What the optimizer is given for a parameter, after any clipping",
    "norm/update0": "The gradient's 2-norm before clipping. Optional if nothing is clipped",
    "weight/update0/NAME": "The parameter after the update",
}
_WITNESSES = {
    "start/NAME": "Each trained parameter before the first update",
    "samples/update0/batch0": "The numbers of the samples in this rank's microbatch",
    "items/update0/batch0, auxiliary/update0/batch0": "[1 + runs, P]: the gradient of the "
    "microbatch's summed loss, and of its auxiliary loss, in float64 and then in rounded runs",
    "padded_auxiliary/update0/batch0": "Optional: the same if padding counted, to name that fault",
}

OPERATIONS = {
    "model_steps": Description(
        "Trains any model on labelled samples, with SGD at the rate 1/64.", _OUTPUTS, _WITNESSES
    ),
    "preference_steps": Description(
        "Trains any language model on pairs, on judged completions or on rewards.",
        _OUTPUTS,
        _WITNESSES,
    ),
}

CHOICES = {
    "task": "What the labels are",
    "loss": "Who computes the loss",
    "unlabelled_sample": "Whether a sample has only ignored labels",
    "clipped": "Whether there is a `limit`",
    "generations": "When GRPO draws completions, by `generation_batches`",
    "completion_mask": "What GRPO ignores: truncated completions, or tokens inside them",
    "dpo_with_sft": "Whether DPO has a `term_weight`",
    **{name: f"Whether `batching` is `{name}`" for name in ("flattened", "packed", "rebalanced")},
}
CONVENTIONS = {"short_window": accumulation.CONVENTIONS["short_window"]}
