"""The operations of the accumulation family."""

from gradoracle.conformance.reference import Description, clipping

_SAMPLES = {"samples/epoch0/batch0": "The numbers of the samples in this rank's batch"}

OPERATIONS = {
    "accumulate": Description(
        "Trains the model of `clipped_steps` over given windows of microbatches.",
        {
            "synced/step0/micro0/p0": "With `inspect`: the unscaled gradient after a backward "
            "that syncs",
            "local/step0/micro0/p0": "The same, after one that does not",
            "weight/step0/micro0/p0": "The weight after the microbatch, and any update",
            "lr/step0/micro0": "The first group's learning rate at that time",
        },
    ),
    "accumulate_over_loader": Description(
        "Trains one weight over a data loader. The library shards the data, and decides when to "
        "update.",
        {
            "held/epoch0/batch0/p0": "The gradient after the batch's backward",
            "updates/epoch0/batch0": "Whether an update followed",
            "weight/epoch0/batch0/p0, lr/epoch0/batch0": "The weight and the learning rate then",
        },
        _SAMPLES,
    ),
    "token_mean": Description(
        "Trains any causal language model, of which only the head is judged. Its gradient is "
        "Σₜ (softmax(zₜ) − yₜ) hₜᵀ / n over a window's n target tokens. A window with none has no "
        "defined result.",
        {
            "updates": "How many there were",
            "gradient/update0, lr/update0": "The head's gradient and the rate of an update",
            "weight/update0": "The head after it",
        },
        {
            **_SAMPLES,
            "hidden/epoch0/batch0, logits/epoch0/batch0": "The head's input h and its output z",
        },
    ),
}

CHOICES = {
    "unused": clipping.CHOICES["unused"],
    "early_sync": "Whether there are `early_syncs`",
    "short_window": "Whether the last window has fewer than K microbatches",
    "inner_loop": "Whether there is one",
    "abandoned_epoch": "Whether `abandon_after` is set",
    "evaluation": "A forward on other data, in eval mode and under `no_grad`",
    "logging": "The gradients or their norm are read, as a logger does",
    "idle_forward": "A forward on other data in training mode, which gets no backward",
    "saving": "A checkpoint is saved, and training goes on",
    "resuming": "After an update, a checkpoint is saved and fresh objects go on from it",
    "count_change": "K changes between two windows. Over a data loader, as an epoch begins",
    "count_change_in_epoch": "A `count_change` may also come within an epoch",
    "uneven_inputs": "Whether there is a `run_out`",
    "physical_batches": "Each of the `shares` has its own forward and backward",
    "several_backwards": "The `shares` are backward calls on the graph of one forward",
}
CONVENTIONS = {
    "short_window": "The divisor of a window with fewer than K microbatches. `divided-by-k` "
    "departs from the full-batch gradient, and the report says so",
    "scheduler_steps": "Accelerate advances a prepared scheduler W times at each update, or once "
    "with `split_batches`",
    "accumulates_in": "FSDP2 accumulates unsynced gradients in its reduce dtype",
}
