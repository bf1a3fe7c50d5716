"""The operations on a mesh, for accumulation, clipping and tiling."""

from gradoracle.conformance.reference import Description, clipping

OPERATIONS = {
    "mesh_steps": Description(
        "Trains a network on the case's mesh, for up to 3 steps with SGD. A pass's loss is "
        "`loss_weight` times the sum of its tokens' losses over its entry in `divisors`, taken in "
        "at least float32. The objective is the sum of a replica's passes over `passes_averaged`, "
        "averaged over replicas. A rank returns only the parameters in `held_by(rank)`, each "
        "whole, gathered from the ranks that it shares that parameter with.",
        {
            "loss/step0": "Of each of this rank's K passes, on the ranks of the last stage. Along "
            "`sequence`, the share of its own tokens",
            "gradient/step0/head.bias": "After every reduction, and before clipping",
            "norm/step0": "When clipping by norm: the number that a user reads on this rank",
            "clipped/step0/head.bias": "When clipping",
            "skipped/step0": "If the case has an overflow: whether the step was skipped",
            "update/step0/head.bias": "The weight before the step minus the weight after it",
        },
        {
            "part_sizes/step0/block0.norm.weight": "Under the order `parts-clipped`, the sum over "
            "ranks of the absolute values of their parts of a gradient",
            "routing/step0/block1": "[K, examples, tokens, experts], not 0 where a token went. "
            "Without it, a step in which a token is near a tie has no judged gradient",
            "work/step0": "For diagnoses only: in order, a row of `Work`, stage and microbatch "
            "for each thing that a schedule did on this rank",
        },
    ),
    "parallel_layer": Description(
        "Runs one layer that the ranks along `tensor` share, forward and backward.",
        {
            "output": "Whole, on every rank",
            "input_grad": "Unless the input is frozen, or holds token ids",
            "grad/layer.weight, grad/up.bias": "Whole, for each of `trained`",
        },
    ),
    "parallel_loss": Description(
        "Takes the cross-entropy of logits whose classes the ranks along `tensor` share.",
        {"loss": "The same on every rank", "logits_grad": "Whole, under the case's `upstream`"},
    ),
}

_FIT = "the ranks that share it: they divide it, they do not, or one gets nothing"
CHOICES = {
    "widths": f"How a split layer's width fits {_FIT}",
    "lengths": "The same for an example's tokens",
    "vocabulary": "The same for the classes",
    "heads": "The same for the key and value heads",
    "replicated_blocks": "Whether some units are not split, although there is a `tensor` axis",
    "bias": "Whether layers have one",
    "microbatches": "Of one call, beside the ranks along `pipeline`: a multiple, more or fewer",
    "top_k": "The experts that a token goes to",
    "routing_weights": "The chosen experts' softmax weights as they are, or divided by their sum: "
    "always, or only if there are several",
    "several_steps": "Whether there is more than one",
    "ignored_labels": "Whether some labels are −100",
    "embedding": "Whether the inputs are token ids",
    "tied": "Whether the embedding's table is also the head",
    "norm": "Whether units start with a `TokenNorm`",
    "attention": "Whether a unit may be `Attention`",
    "grouped_heads": "Whether two query heads share each key and value",
    "experts": "Whether a unit may be `Experts`. With an `expert` axis, one always is",
    "class_weights": "Whether the classes have weights",
    "frozen": "Whether some weights need no gradient",
    "frozen_norm": "Whether the gain of a `TokenNorm` needs none",
    "overflow": "Whether one gradient is infinite on one rank. Only under a loss scale",
    "several_groups": "Whether there is a `second_group`",
    "by_value": "Whether `clipping/mesh` also clips by value",
}
CONVENTIONS = {
    "epsilon": clipping.CONVENTIONS["epsilon"],
    "over_sequence": "How the gradients of the ranks along `sequence` are combined, each being "
    "that of its own tokens' share of the loss",
    "smoothing": "Whether α / V goes to every class, or α / (V − 1) to each wrong one",
    "reported_loss": "Whether `loss` holds this rank's passes, or on every rank the objective",
}
