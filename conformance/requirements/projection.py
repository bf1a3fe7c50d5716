"""The requirements of the projection family."""

from gradoracle.conformance.requirements import Requirement

SYMBOLS = (
    "Example n has the loss ℓₙ. A layer with weights θ maps rows a to rows whose gradients are g. "
    "L, R and P are projection matrices with p rows."
)

REQUIREMENTS = (
    Requirement(
        "PROJ-1",
        "An example's gradient of each parameter is the gradient of that example's own loss, in "
        "the parameter's shape and dtype.",
        "∂ℓₙ/∂θ",
    ),
    Requirement(
        "PROJ-2",
        "While gradients are collected, autograd's batch gradient is the sum of the examples' "
        "gradients.",
        "Σₙ ∂ℓₙ/∂θ",
    ),
    Requirement(
        "PROJ-3",
        "An example that is run alone, after its batch, gets the same gradient or sketch.",
    ),
    Requirement(
        "PROJ-4",
        "A sketch is the example's or token's gradient, with the bias as its last column, split "
        "into heads and projected by the backend's own matrices.",
        "L (Σ g aᵀ) Rᵀ",
    ),
    Requirement(
        "PROJ-5",
        "Settings that are saved and loaded give bit-identical sketches.",
    ),
    Requirement(
        "PROJ-6",
        "A projection matrix preserves squared norms in expectation.",
        "Var Pᵢⱼ = 1/p",
    ),
    Requirement(
        "PROJ-7",
        "A projection matrix preserves inner products in expectation: its entries are "
        "uncorrelated, have mean 0 and follow the requested distribution.",
        "E Pᵀ P = I",
    ),
    Requirement(
        "PROJ-8",
        "The same seed, layer and side give the same matrix, in the cell's dtype.",
    ),
    Requirement(
        "PROJ-9",
        "Other layers, sides and seeds give uncorrelated matrices.",
    ),
    Requirement(
        "PROJ-10",
        "A low-rank projector takes a gradient G into its basis, and back with the scale s, for "
        "every shape, side and rank.",
        "R = Pᵀ G Q, and s · P R Qᵀ",
    ),
    Requirement(
        "PROJ-11",
        "When a refresh is due, a low-rank basis is orthonormal and spans that gradient's leading "
        "singular vectors. In other steps it does not change, not even by a reload.",
    ),
    Requirement(
        "PROJ-12",
        "A low-rank optimizer keeps its rule's moments of the projected gradient, also across a "
        "refresh, and projects its step back. The decay acts on the whole weight.",
        "(1 − lr · λ)w − s · P · step(R) · Qᵀ",
    ),
    Requirement(
        "PROJ-20",
        "The gradient that is collected for a document is that of its own loss, whichever "
        "documents share its batch.",
        "∂ℓₙ/∂z, at the logits z",
    ),
)
