"""The requirements of the normalization family."""

from gradoracle.conformance.requirements import Requirement

SYMBOLS = (
    "G is a gradient [out, in] and V its moments. r and c are the means of V's rows and columns. "
    "An optimizer has weights w, a gradient g, a weight decay λ and a step number t."
)

REQUIREMENTS = (
    Requirement(
        "NORM-1",
        "A normalizer divides weight and bias gradients by the root of their moments, with ε "
        "where its convention says.",
        "G / (√V + ε)",
    ),
    Requirement(
        "NORM-2",
        "Full moments factor into their row and column means, and factored ones expand to their "
        "outer product over the mean of the rows. The bias's moments stay as they are.",
        "r cᵀ / mean r, unspecified if r is zero",
    ),
    Requirement(
        "NORM-3",
        "A normalized sketch equals normalizing the whole layer's gradient, then splitting it "
        "into heads and projecting it.",
    ),
    Requirement(
        "NORM-4",
        "Normalizing changes neither the moments nor autograd's gradient, and an example's result "
        "does not depend on its batch.",
    ),
    Requirement(
        "NORM-5",
        "Settings and moments that are saved and loaded give bit-identical sketches.",
    ),
    Requirement(
        "NORM-6",
        "After every step, the weights are those of Adam, AdamW or AMSGrad on the mean of the "
        "ranks' gradients, and are the same on every rank.",
        "w − lr · m̂ / (√v̂ + ε), with the bias-corrected running means m̂ of g and v̂ of g²",
    ),
    Requirement(
        "NORM-7",
        "After every step, the weights are those of Adafactor, in the form that its conventions "
        "name.",
        "(1 − lr · λ)w − α · U / max(1, RMS(U) / d), with U = g / max(√V, ε₁)",
    ),
    Requirement(
        "NORM-8",
        "After every step, the weights are those of Muon.",
        "(1 − lr · λ)w − lr · s · NS(g + μB), with the momentum B and the Newton–Schulz iteration "
        "NS",
    ),
    Requirement(
        "NORM-9",
        "After every step, an optimizer holds the moments of its rule. In the end it has counted "
        "the steps that each parameter took.",
    ),
    Requirement(
        "NORM-10",
        "A normalized sketch is right in float16 whenever its inputs and its result fit float16.",
    ),
    Requirement(
        "NORM-11",
        "A conversion is right whenever the moments and the result fit their dtype.",
    ),
    Requirement(
        "NORM-12",
        "At the sizes of real models, Adam updates every element of a weight and of its moments.",
    ),
)
