"""The operations of the K-FAC family."""

from gradoracle.conformance.reference import Description

_OPERATOR = {
    "A/l0, G/l0": "Each covered layer's factors. A bias on its own has no A",
    "product/first/l0, product/again/l0": "The matrix times `vectors`, in two calls",
    "solve/first/l0, solve/again/l0": "With a `damping_rule`: the damped solve, in two calls",
    "trace, norm": "The trace and the Frobenius norm. `norm` is not judged in float16, where its "
    "squares overflow",
}
_CHOSEN = {
    "A/l0, G/l0": "The factors again, from which the later stages are judged",
    "targets": "For a sampled Fisher: [samples, N, T, classes]",
}
_STEPS = {
    "A/step0/l0, G/step0/l0": "Each treated layer's factors after the step",
    "plain/step0/l0": "The averaged, unscaled gradient before the step, as [out, in], with a bias "
    "as its last column",
    "grad/step0/l0": "The same after the step",
}
_STAGES = {"A/step0/l0, G/step0/l0, plain/step0/l0": "Rank 0's outputs of those names, again"}

OPERATIONS = {
    "kfac_curvature": Description(
        "Builds a data set's Kronecker-factored curvature matrix, to multiply by and to solve "
        "with. The model is a sum of branches, one for each layer. Its weights are zero, so its "
        "output is `logits`. A layer whose output at position s is y adds "
        "`readout` · (`upstream` ∘ y) to the logits of loss term s mod T.",
        _OPERATOR,
        _CHOSEN,
    ),
    "ekfac_curvature": Description(
        "As `kfac_curvature`, with corrected eigenvalues and T = 1.",
        {**_OPERATOR, "eigenvalues/l0": "Λ, as [out, columns]"},
        {**_CHOSEN, "eigenvalues/l0": "Λ again", "basis/A/l0, basis/G/l0": "The eigenvectors"},
    ),
    "kfac_influence": Description(
        "Fits each module's curvature on the training examples, and computes influence scores. "
        "An example's loss is Σ ⟨output, `upstream`⟩ over all calls.",
        {
            "A/l0, G/l0": "Under `kfac` and `ekfac`: the factors, with a bias last",
            "spectrum/A/l0, spectrum/G/l0": "Under `kfac`: their eigenvalues, in the bases' order",
            "eigenvalues/l0": "Under `ekfac` and `diagonal`: Λ, as [out, columns]",
            "score/all, score/l0": "Summed, or `per_module`. Pairwise ones are [queries, N], with "
            "S last if `per_token`; a summed axis has length 1. Others are [N]",
        },
        {"basis/A/l0, basis/G/l0": "The factors' eigenvectors, in columns"},
    ),
    "kfac_steps": Description(
        "Runs a program of training steps under a preconditioner. The layers stand side by side, "
        "and each gets `upstream` times the loss scale as the gradient of its output.",
        _STEPS,
        _STAGES,
    ),
    "kfac_first_step": Description(
        "As `kfac_steps`, with one layer and one pass.", _STEPS, _STAGES
    ),
    "kfac_settings": Description(
        "Builds a preconditioner, which must accept valid settings and refuse the others.",
        {"accepted, refused": "One of the two, as 1"},
    ),
}

CHOICES = {
    "layer": "The kind of each layer",
    "grouped": "Whether a convolution has groups",
    "calls": "How often one of the modules is called",
    "masked": "Whether there is a `mask`",
}
CONVENTIONS = {
    "convolution_scale": "`rows-and-positions-squared` also divides a convolution's A and G by S²",
    "history_start": "What the running averages start from",
    "unpaired_forward": "`counted` lets a training-mode forward pass with no backward pass into "
    "A's mean. `microbatch` also counts it as one of the K passes after which a hook updates the "
    "factors",
    "grouped_gradient": "`averaged` builds each ∇ from patches averaged over groups",
    "grouped_correction": "`averaged` builds EKFAC's ∇ₙ from patches averaged over groups",
}
