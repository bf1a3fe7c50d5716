"""The requirements of the K-FAC family."""

from gradoracle.conformance.requirements import Requirement

SYMBOLS = (
    "A layer maps rows a to rows whose gradients are g. Each of N examples has S rows, and D is "
    "the loss's divisor. V is a gradient [out, in], λ the damping and α the decay."
)

REQUIREMENTS = (
    Requirement(
        "KFAC-1",
        "An operator's A is the second moment of the rows that the layer really sees, however the "
        "data set is batched.",
        "Σ a aᵀ / (N S)",
    ),
    Requirement(
        "KFAC-2",
        "An operator's G is the second moment of what the chosen Fisher type sends back to the "
        "layer. Sampled targets are draws from the model's prediction.",
        "Σ g gᵀ / D",
    ),
    Requirement(
        "KFAC-3",
        "A product applies each layer's G ⊗ A, in the vectors' dtype. It does so again on a "
        "second call, and after the state is saved and loaded.",
        "G V A",
    ),
    Requirement(
        "KFAC-4",
        "A solve applies the inverse under the chosen damping rule, on every call.",
        "(G ⊗ A + λ I)⁻¹ V, if the damping is exact",
    ),
    Requirement(
        "KFAC-5",
        "The trace and the Frobenius norm are those of the matrix that a product applies.",
        "Σ tr G · tr A and √(Σ ‖G‖² ‖A‖²), over layers",
    ),
    Requirement(
        "KFAC-6",
        "EKFAC's bases are orthonormal eigenvectors of A and G, and its eigenvalues are the "
        "second moments of the examples' gradients in those bases.",
        "Σₙ (Q_Gᵀ ∇ₙ Q_A)² / D",
    ),
    Requirement(
        "KFAC-7",
        "A preconditioner's A takes one running-average update in each step that is due, from the "
        "mean over microbatches and ranks. Nothing else changes it: not another step, eval mode, "
        "a dropped pass or a reload.",
        "α A + (1 − α) · mean(Σ a aᵀ / (N S))",
    ),
    Requirement(
        "KFAC-8",
        "A preconditioner's G is free of the loss scale, and takes one running-average update in "
        "each step that is due, as its A does.",
        "α G + (1 − α) · mean(Σ g gᵀ / (N S))",
    ),
    Requirement(
        "KFAC-9",
        "Every rank ends a step with the same gradient, in its own dtype: preconditioned with the "
        "last decomposition, then KL-clipped. A skipped layer keeps its gradient.",
        "P · min(1, √(kl / |lr² Σ ⟨P, V⟩|)), where P is the damped solve of V",
    ),
    Requirement(
        "KFAC-10",
        "The preconditioner's hooks leave the plain gradient as autograd gives it.",
    ),
    Requirement(
        "KFAC-11",
        "Valid settings are accepted.",
    ),
    Requirement(
        "KFAC-12",
        "Invalid settings are refused when the preconditioner or its scheduler is built.",
    ),
    Requirement(
        "KFAC-13",
        "An influence tool's A and G are means over the R rows of all calls of a module, without "
        "padding, however the examples and the modules are batched and partitioned.",
        "Σ a aᵀ / R and Σ g gᵀ / R",
    ),
    Requirement(
        "KFAC-14",
        "Its bases are orthonormal eigenvectors of A and G. Its eigenvalues are theirs, or the "
        "second moments of the examples' whole gradients in those bases.",
        "Λ = Σₙ (Q_Gᵀ ∇ₙ Q_A)² / N",
    ),
    Requirement(
        "KFAC-15",
        "An influence score multiplies a measurement's preconditioned gradient by a training "
        "example's gradient, each taken over all calls of each module.",
        "Σ ⟨Q_G ((Q_Gᵀ ∇ₘ Q_A) / (Λ + λ)) Q_Aᵀ, ∇ₙ⟩, over modules",
    ),
)
