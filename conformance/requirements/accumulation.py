"""The requirements of the accumulation family."""

from gradoracle.conformance.requirements import Requirement

SYMBOLS = (
    "W ranks each run K microbatches in a window, and one update follows. gₖᵣ is the gradient of "
    "rank r on microbatch k, m is the latest microbatch, and j the last one after which the ranks "
    "synced."
)

REQUIREMENTS = (
    Requirement(
        "ACC-1",
        "Between syncs, each rank holds the gradient that was last synced, plus its own later "
        "microbatches.",
        "Σ_{k ≤ j} mean_r(gₖᵣ) / K + Σ_{j < k ≤ m} gₖᵣ / K",
    ),
    Requirement(
        "ACC-2",
        "After a backward that syncs, every rank holds the same gradient, averaged over ranks and "
        "microbatches. An unused parameter contributes zero.",
        "Σ_{k ≤ m} mean_r(gₖᵣ) / K",
    ),
    Requirement(
        "ACC-3",
        "Weights change at the end of a window and at no other time, by the learning rate times "
        "the synced gradient, and are the same on every rank.",
        "w − lr · Σₖ mean_r(gₖᵣ) / K",
    ),
    Requirement(
        "ACC-4",
        "The learning rate moves along its schedule at each update and at no other time.",
    ),
    Requirement(
        "ACC-5",
        "Over a dataloader, a window ends after its number of batches, or with the epoch unless "
        "that is turned off. Other dataloaders have no effect on it.",
    ),
    Requirement(
        "ACC-6",
        "An epoch uses every sample once. Only its last batch may be padded with repeats, which "
        "then count, or be dropped on request.",
    ),
    Requirement(
        "ACC-7",
        "A language model's gradient is that of the mean over all target tokens of the window, on "
        "all ranks. With averaging across ranks off, it is the mean of each rank's token mean.",
        "∇ Σ (a target token's loss) / (the number of target tokens)",
    ),
    Requirement(
        "ACC-8",
        "Each pass of a network uses the current weights, computes its products in the cell's "
        "dtype, and gives each trained parameter the gradient of its loss times the loss scale s.",
        "gₖᵣ · s / K",
    ),
    Requirement(
        "ACC-30",
        "However a network is laid out over a mesh, its loss, and the gradient of each parameter "
        "on every rank that holds it, are those of the whole network on all of the data.",
    ),
    Requirement(
        "ACC-31",
        "On a mesh, each parameter moves by the learning rate times that gradient, and its "
        "replicas and tied copies stay equal, bit for bit.",
    ),
    Requirement(
        "ACC-40",
        "However a window's samples are split over microbatches and ranks, padded or packed, every "
        "parameter of a model gets the gradient of the full batch. A microbatch's own mean, and "
        "an auxiliary loss a with coefficient c, are averaged over the window.",
        "∇ [Σ (an item's loss) / (the number of items) + c · mean_{k,r}(aₖᵣ)]",
    ),
    Requirement(
        "ACC-41",
        "A trainer on preferences or rewards gives every parameter the gradient of its method's "
        "objective L, averaged over the window.",
        "∇ mean_{k,r}(Lₖᵣ + c · aₖᵣ)",
    ),
)
