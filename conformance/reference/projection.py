"""The operations of the projection family."""

from gradoracle.conformance.reference import Description, optimizers

_SKETCH = {
    "sketch/l0": "[rows, p, p] for each layer, or for each head as `l0.h0`. A side that is not "
    "projected keeps its size. A flat projection gives one block, `sketch/all`, of [rows, p]",
    "batch/l0/weight, batch/l0/bias": "Autograd's gradient, with a linear weight as [out, in]",
}
_BASIS = "P [m, r] and Q [n, r], for each side that is projected"
_MATRICES = {
    "left/l0, right/l0, flat/l0": "The matrices of each layer or head. Heads may share one"
}

OPERATIONS = {
    "per_example_gradients": Description(
        "Takes each example's gradient of layers that stand side by side, named `l0`, `l1` and "
        "so on.",
        {
            "grad/l0/weight, grad/l0/bias": "[N, the parameter's shape]",
            "batch/l0/weight, batch/l0/bias": "The whole batch's gradient",
            "alone/l0/weight, alone/l0/bias": "[1, the parameter's shape]: the last example, run "
            "as a batch of one",
        },
    ),
    "sketch_gradients": Description(
        "Projects the gradient of each example, or of each marked token, for each layer.",
        {
            **_SKETCH,
            "alone/l0": "The sketch of the last example, run alone",
            "reloaded/l0": "With `reload`: the sketch from the loaded settings",
        },
        {**_MATRICES, "saved/l0": "With `reload`: the sketch from the settings that were saved"},
    ),
    "sketch_transformer": Description(
        "Builds the model from a config, pads the documents on the right, runs next-token "
        "cross-entropy and sketches the linear layers. They are numbered in the order of their "
        "calls, four to a block.",
        {**_SKETCH, "loss_gradient": "With `loss`: the gradient that reached the logits"},
        {
            **_MATRICES,
            "inputs/l0, upstream/l0": "What each layer saw. They must add up to autograd's "
            "gradient, and `upstream` must be zero where no loss can reach",
            "logits": "With `loss`: [documents, longest, vocabulary]",
        },
    ),
    "projection_matrices": Description(
        "Makes each matrix that `case.shapes` lists, twice. A name such as `left/l0/s1` gives the "
        "side, the layer and the position of the seed.",
        {"repeated/left/l0/s1": "The matrix, made again from scratch"},
        {"left/l0/s1": "The matrix"},
    ),
    "low_rank_projection": Description(
        "Projects each step's gradient on its leading singular vectors, and back.",
        {"projected/step0": "R", "restored/step0": "R, projected back and scaled"},
        {"basis/left/step0, basis/right/step0": _BASIS},
    ),
    **{
        f"low_rank_{rule.lower()}": Description(
            f"As `{rule.lower()}_steps`, but the moments of a group with a projection are those of "
            "its projected gradients.",
            {
                "weight/step0/p1, master/step0/p1, count/p1": "As there, and so are the moments",
                "projected/step0/p1": "R, in the last step that had a gradient",
            },
            {"basis/left/step0/p1, basis/right/step0/p1": _BASIS},
        )
        for rule in ("Adam", "Adafactor")
    },
}

CHOICES = {
    **optimizers.CHOICES,
    "judged_loss": "Whether the case has a `loss`",
    "log_odds": "Whether that is the log-odds against the label",
    "smoothed_loss": "Whether it has label smoothing",
    "layer": "The kind of each layer",
    "called_twice": "Whether there is a `second_call`",
    "sides": "Which sides of a gradient are projected",
    "distribution": "Of a matrix's entries",
    "seeded": "Whether the projection has a seed",
    "heads": "Whether a layer's rows are split into heads",
    "per_token": "Whether each token has a gradient of its own",
    "storage": "How a weight is stored: as [in, out] if transposed, and an expert as a slice of a "
    "fused parameter",
}
CONVENTIONS = {
    **optimizers.CONVENTIONS,
    "decay_place": "Whether AdamW's decay shrinks the weight before the update or after it",
}
