"""The requirements of the tiling family."""

from gradoracle.conformance.requirements import Requirement

SYMBOLS = (
    "W ranks each run K microbatches under the loss scale s. J is the objective of one pass, x "
    "its input and θ a parameter. ℓₜ is a token's loss and wₜ its weight."
)

REQUIREMENTS = (
    Requirement(
        "TILE-1",
        "A tiled MLP gives the untiled output, in the input's dtype, for any tile count.",
    ),
    Requirement(
        "TILE-2",
        "Each trained parameter of a block gets the untiled gradient, whether or not the input "
        "needs one.",
        "Σ ∂J/∂θ / K",
    ),
    Requirement(
        "TILE-3",
        "The input gets the untiled gradient, in its own dtype.",
        "(s / K) · ∂J/∂x",
    ),
    Requirement(
        "TILE-4",
        "A tiled cross-entropy gives the untiled loss, under the declared convention for a mean.",
        "ℓₜ, Σ ℓₜ or Σ ℓₜ / Σ wₜ",
    ),
    Requirement(
        "TILE-5",
        "The head gets the untiled gradient, times the gradient that arrives at the loss.",
        "Σ ∂J/∂θ / K",
    ),
    Requirement(
        "TILE-6",
        "In a training step, the optimizer gets the untiled gradient, averaged over microbatches "
        "and ranks, free of the loss scale and the same on every rank.",
        "Σ ∂J/∂θ / (W · K)",
    ),
    Requirement(
        "TILE-7",
        "With dropout, the backward pass differentiates the forward pass that really ran.",
    ),
    Requirement(
        "TILE-9",
        "At the sizes of real models, the loss and every row of its gradients are right, on both "
        "sides of a kernel's block edges and past 2³¹ elements.",
    ),
    Requirement(
        "TILE-10",
        "In float16, the loss scale keeps the gradients of rare classes from underflowing.",
    ),
    Requirement(
        "TILE-20",
        "A column-, row- or vocabulary-parallel layer gives the output and the gradients of the "
        "whole layer, whether or not the ranks divide its width or its tokens.",
    ),
    Requirement(
        "TILE-21",
        "A vocabulary-parallel cross-entropy gives the loss of the whole vocabulary on every "
        "rank, and its gradient times the one that arrives at the loss.",
    ),
)
