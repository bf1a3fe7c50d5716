"""The requirements of the clipping family."""

from gradoracle.conformance.requirements import Requirement

SYMBOLS = (
    "g is the list of all gradients, ‖g‖ the p-norm of their elements together, c the limit, W "
    "the number of ranks and K the number of microbatches."
)

REQUIREMENTS = (
    Requirement(
        "CLIP-1",
        "Clipping by the 1-, 2- or ∞-norm scales all gradients down to the limit together, in "
        "their dtype. A gradient under half the limit is unchanged, bit for bit.",
        "g · min(1, c / (‖g‖ + ε))",
    ),
    Requirement(
        "CLIP-2",
        "The reported norm is that of all gradients before clipping, without the loss scale, and "
        "the same on every rank.",
        "‖g‖",
    ),
    Requirement(
        "CLIP-3",
        "Clipping by value brings each element within the limit, exactly.",
        "min(max(g, −c), c)",
    ),
    Requirement(
        "CLIP-4",
        "A training step averages over microbatches and ranks, unscales, clips once across all "
        "parameter groups, and applies the result on every rank.",
        "w − lr · clip(Σ g / (W · K))",
    ),
    Requirement(
        "CLIP-5",
        "A gradient read between backward and step is the averaged one, times the loss scale "
        "until it is unscaled.",
    ),
    Requirement(
        "CLIP-6",
        "A step is skipped, on every rank, exactly when some rank's gradient is not finite. It "
        "leaves no trace in the weights or in later steps.",
    ),
    Requirement(
        "CLIP-7",
        "After the user edits the gradient, the getters, the norm and the update all follow the "
        "edited one.",
    ),
    Requirement(
        "CLIP-8",
        "Per-example clipping sums the examples' gradients, each clipped over all parameters or "
        "for each on its own. A mean loss divides by the expected batch size times the "
        "accumulated batches.",
        "Σᵢ gᵢ · min(1, c / (‖gᵢ‖₂ + ε))",
    ),
    Requirement(
        "CLIP-9",
        "Clipping by norm, and the reported norm, are right whenever the gradient, its norm and "
        "the result fit the dtype.",
    ),
    Requirement(
        "CLIP-10",
        "The norm of up to 2²⁵ elements is as accurate as a sum in blocks.",
    ),
    Requirement(
        "CLIP-11",
        "Each pass of a network uses the current weights and loss scale, and computes its products "
        "in the cell's dtype. The scale falls after an overflow, and grows only when it is due.",
    ),
    Requirement(
        "CLIP-12",
        "At the sizes of real models, every element counts in the norm and is clipped, alone and "
        "in a training step with the library's default buckets.",
    ),
    Requirement(
        "CLIP-14",
        "A step of DP-SGD is one update, with the sum of the clipped gradients of each example's "
        "own loss, under the limit that is then in force. It does not depend on how the batch is "
        "split over ranks and physical batches. A mean divides by the expected batch size B.",
        "Σᵢ gᵢ · min(1, c / (‖gᵢ‖₂ + ε)) / B",
    ),
    Requirement(
        "CLIP-15",
        "An adaptive limit follows the share b of all the step's examples that were not clipped.",
        "c · exp(−η (b − γ))",
    ),
    Requirement(
        "CLIP-20",
        "Adaptive clipping scales each unit's gradient down to a limit that the unit's weight "
        "sets. It changes no other gradient, and no weight.",
        "gᵢ · Lᵢ / max(‖gᵢ‖, δ) if ‖gᵢ‖ ≥ Lᵢ = c · max(‖wᵢ‖, ε)",
    ),
    Requirement(
        "CLIP-30",
        "On a mesh, every rank reports the norm of the whole network's gradient. It counts each "
        "shard, stage and expert, and a replicated or tied parameter once.",
        "‖g‖",
    ),
    Requirement(
        "CLIP-31",
        "On a mesh, every shard, stage and expert is clipped as in the whole network, and moves "
        "by the learning rate times the result.",
    ),
    Requirement(
        "CLIP-32",
        "On a mesh, what is clipped is the whole network's gradient, after every reduction.",
    ),
)
