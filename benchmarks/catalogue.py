"""The planted faults. A fault's name switches it on in the implementations."""

from benchmarks.mesh_catalogue import MESH_FAULTS
from benchmarks.planted import Fault, Kind

_Row = tuple[str, Kind] | tuple[str, Kind, str]

_ROWS: dict[str, list[_Row]] = {
    "projection/per-example": [
        ("a mean is not undone", Kind.FACTOR),
        ("examples are mispaired", Kind.AXIS),
        ("a square weight is not transposed", Kind.AXIS, "square, and stored transposed"),
    ],
    "projection/sketch": [
        ("the bias is the first column", Kind.AXIS),
        ("the last position is lost", Kind.LOST),
        ("a sketch is 64 roundoffs high", Kind.FACTOR, "64 roundoffs"),
    ],
    "projection/matrices": [
        ("rows have unit length", Kind.FORMULA),
        ("the seed is cut to 32 bits", Kind.STALE, "two seeds, equal in their low bits"),
    ],
    "projection/low-rank": [
        ("the last vectors are kept", Kind.AXIS),
        ("a square basis is not transposed", Kind.AXIS, "full rank, and two vectors or more"),
        ("the refresh is one step late", Kind.STALE),
        ("every step refreshes", Kind.ORDER),
        ("each side is scaled", Kind.FACTOR, "both sides, and a scale"),
        ("the SVD is of bfloat16 values", Kind.PRECISION, "one 16-bit rounding"),
    ],
    "projection/low-rank-adam": [
        ("a refresh resets the moments", Kind.LOST),
        ("the decay is scaled", Kind.FACTOR, "a scale, and weight decay"),
    ],
    "projection/low-rank-adafactor": [("the step ignores the weight's size", Kind.FORMULA)],
    "normalization/sketch": [
        ("epsilon is inside the root", Kind.FORMULA),
        ("each head has its own mean of rows", Kind.DENOMINATOR, "Adafactor, and heads"),
        ("square moments are transposed", Kind.AXIS, "Adam, and a square weight"),
    ],
    "normalization/adam": [
        ("parameters share a step count", Kind.STALE),
        ("summed over ranks", Kind.FACTOR),
        ("AdamW's decay is coupled", Kind.ORDER, "AdamW, and weight decay"),
    ],
    "normalization/adafactor": [("the update is not clipped", Kind.ORDER)],
    "normalization/muon": [("Muon's scale swaps the axes", Kind.AXIS)],
    "tiling/mlp": [
        ("a ragged last tile is dropped", Kind.LOST),
        ("tiles get their neighbours' gradients", Kind.AXIS),
        ("the backward is 64 roundoffs high", Kind.FACTOR, "64 roundoffs"),
    ],
    "tiling/dropout": [("another dropout mask is used", Kind.STALE)],
    "tiling/mlp-step": [
        ("not reduced after an empty tile", Kind.SYNC, "an empty tile, and several ranks"),
        ("the loss is not scaled", Kind.FACTOR),
    ],
    "tiling/loss": [("a mean of tile means", Kind.DENOMINATOR, "a mean, and unequal tiles")],
    "tiling/long-loss": [
        ("tile losses are summed in the dtype", Kind.PRECISION, "16 bits, and many tiles")
    ],
    "clipping/global-norm": [
        ("epsilon is 1e-8", Kind.FORMULA, "a small norm, over the limit"),
        ("the factor is not clamped to 1", Kind.FORMULA),
        ("the norm leaves out a fourth tensor", Kind.LOST),
        ("the factor is 32 roundoffs high", Kind.FACTOR, "32 roundoffs"),
        ("bfloat16 norms are summed in bfloat16", Kind.PRECISION, "bfloat16, and a long tensor"),
    ],
    "clipping/adaptive": [
        ("units lie along the last axis", Kind.AXIS),
        ("weights have no floor", Kind.FORMULA, "a small weight, and a clipped unit"),
    ],
    "clipping/step": [
        ("clipped before unscaling", Kind.ORDER, "a loss scale, and clipping by norm"),
        ("only the rank that overflows skips", Kind.SYNC, "an overflow, and several ranks"),
    ],
    "clipping/edited-step": [("the norm is taken before the edit", Kind.STALE)],
    "kfac/influence": [
        ("padding is counted", Kind.DENOMINATOR, "a mask, and Kronecker factors"),
        ("a third call is lost", Kind.LOST),
        ("eigenvalues use the true targets", Kind.ORDER, "sampled targets, and fitted eigenvalues"),
        ("the heuristic takes the largest eigenvalue", Kind.FORMULA),
    ],
    "kfac/first-step": [
        ("A is 0.1% high", Kind.FACTOR),
        ("eigen damping is factored", Kind.FORMULA),
    ],
    "clipping/private-step": [
        ("a private sum is averaged over ranks", Kind.FACTOR, "a sum, and several ranks"),
        ("a skipped step loses its part", Kind.LOST),
        ("a scheduled limit stays where it began", Kind.STALE),
        ("an example's mean counts its ignored labels", Kind.DENOMINATOR, "a mean, and padding"),
    ],
    "kfac/steps": [
        ("eval passes count", Kind.ORDER),
        ("factors are rank 0's alone", Kind.SYNC),
        ("G keeps the loss scale", Kind.FACTOR),
        ("the damping is never stale", Kind.STALE, "stale inverses, and a damping that moves"),
        ("a resume keeps the old inverses", Kind.STALE, "a resume, and stale inverses"),
        ("the KL clip's rate is not squared", Kind.FORMULA, "an active clip, and a rate not 1"),
    ],
    "accumulation/window": [
        ("the first of three is dropped", Kind.LOST),
        ("summed over ranks", Kind.FACTOR),
        ("an idle parameter is not synced", Kind.SYNC, "unused in the last pass, and two ranks"),
        ("float32 accumulation is ignored", Kind.PRECISION, "16 bits, and float32 asked for"),
        ("the average over ranks is 48 roundoffs high", Kind.FACTOR, "48 roundoffs"),
    ],
    "accumulation/loader": [("a short last window is not applied", Kind.LOST)],
    "accumulation/token-mean": [
        ("a mean of microbatch means", Kind.DENOMINATOR, "accumulation, and unequal counts"),
        ("the first label is counted", Kind.DENOMINATOR),
    ],
    "accumulation/model": [
        ("the auxiliary term is not divided", Kind.FACTOR, "accumulation, and an auxiliary term"),
        ("a short window's own means are divided by K", Kind.FACTOR, "own means, a short window"),
        ("items are counted on one rank", Kind.DENOMINATOR, "ranks, and unequal counts"),
        ("the embedding's gradient is 1% high", Kind.FACTOR, "1% of one parameter"),
    ],
    "accumulation/preference": [("own means are added up", Kind.FACTOR)],
    "accumulation/network autocast": [
        ("autocast is not entered", Kind.ORDER),
        ("autocast's cache of weights outlives the step", Kind.STALE),
        ("there are no master weights", Kind.PRECISION),
        ("microbatches are added in 16 bits", Kind.PRECISION, "accumulation, and float32 weights"),
        ("gradients are sent in 16 bits unasked", Kind.PRECISION, "one 16-bit rounding"),
        ("not divided by the microbatches", Kind.FACTOR),
        ("the loss is not scaled", Kind.FACTOR),
        ("unscaled after each microbatch", Kind.ORDER, "a loss scale, and accumulation"),
        ("unscaled in 16 bits", Kind.PRECISION, "one 16-bit rounding"),
        ("the scale arrives after the backward pass", Kind.ORDER, "float16, and a small loss"),
    ],
    "clipping/network autocast": [
        ("clipped before unscaling", Kind.ORDER, "a loss scale, and clipping"),
        ("unscaled for the clip and again for the step", Kind.FACTOR),
        ("the norm is taken in 16 bits", Kind.PRECISION, "one 16-bit rounding"),
        ("only the rank that overflows skips", Kind.SYNC, "an overflow, and several ranks"),
        ("the scale is not lowered", Kind.STALE),
        ("a skipped step keeps its gradient", Kind.STALE, "an overflow, and a later step"),
        ("unscaled by the next step's scale", Kind.STALE),
    ],
    "tiling/mlp autocast": [
        ("a ragged last tile is dropped", Kind.LOST),
        ("recomputed in autocast's default dtype", Kind.PRECISION, "8 roundoffs, in float16"),
    ],
    "tiling/loss autocast": [("a mean of tile means", Kind.DENOMINATOR, "a mean, unequal tiles")],
    "projection/per-example autocast": [("a mean is not undone", Kind.FACTOR)],
    "accumulation/network tf32": [("float32 is accumulated in bfloat16", Kind.PRECISION)],
}

# Written after the strategies were tuned on those above, and aimed at their corners.
_HELD_OUT: dict[str, list[_Row]] = {
    "projection/per-example": [
        ("positions after the 16th are lost", Kind.LOST),
        ("a second call overwrites the bias", Kind.STALE, "two calls, and a bias"),
    ],
    "projection/sketch": [
        ("equal sides swap their matrices", Kind.AXIS, "two sides, and a square gradient"),
        ("a flat sketch keeps three blocks", Kind.LOST, "flat, and four layers or heads"),
        ("a token's bias is averaged over the sequence", Kind.DENOMINATOR, "per token, and a bias"),
    ],
    "normalization/sketch": [
        ("every head gets the first one's bias moments", Kind.AXIS, "heads, and a bias")
    ],
    "normalization/adam": [
        ("maximize negates the decay too", Kind.ORDER, "maximize, and coupled decay"),
        ("the correction stops at step 6", Kind.STALE),
        ("a zero gradient leaves the second moment alone", Kind.STALE),
    ],
    "normalization/adafactor": [
        ("decay uses the relative step", Kind.FORMULA, "decay, and a rate over 1/√t")
    ],
    "tiling/mlp": [
        ("a ninth tile skips the gate", Kind.LOST, "nine tiles, and a gate"),
        ("a frozen layer's bias keeps one pass", Kind.LOST, "a frozen weight, and accumulation"),
    ],
    "tiling/mlp-step": [
        ("a last tile of one token in a batch is dropped", Kind.LOST, "a batch, and such a tile")
    ],
    "tiling/loss": [
        ("a weighted mean is divided by the count", Kind.DENOMINATOR, "a mean, and class weights"),
        ("a masked pass leaves its scale to the next", Kind.STALE, "no labels, then another pass"),
    ],
    "clipping/global-norm": [
        ("the norm drops the tail after whole blocks of 256", Kind.LOST),
        ("a norm within 0.5% of the limit is left alone", Kind.FORMULA),
    ],
    "clipping/step": [
        ("a NaN after the first step is no overflow", Kind.ORDER, "a NaN, and a later step"),
        ("the inf-norms of groups are added", Kind.FORMULA, "the inf-norm, and several groups"),
    ],
    "clipping/per-example": [
        ("a fourth tensor gets the third's limit", Kind.AXIS, "per layer, and four tensors")
    ],
    "kfac/steps": [
        ("the KL clip scales skipped layers", Kind.ORDER, "an active clip, and a skipped layer"),
        ("a reset keeps G's passes", Kind.STALE),
        ("G is unscaled by the first step's scale", Kind.STALE, "a scale that moves, when due"),
        ("inverses wait for new factors", Kind.ORDER, "inverses that are due, and factors not"),
        ("a third microbatch has half the weight", Kind.DENOMINATOR),
    ],
    "accumulation/window": [
        ("the odd element of a long tensor is not reduced", Kind.SYNC, "long, and uneven shards"),
        ("a sixth microbatch repeats the fifth", Kind.STALE),
        ("a third group is not scheduled", Kind.STALE, "three groups, and a schedule"),
    ],
    "accumulation/loader": [
        ("the count of batches carries into the next epoch", Kind.STALE, "a short window, epochs")
    ],
    "accumulation/token-mean": [("a microbatch with no targets counts one", Kind.DENOMINATOR)],
}

FAULTS = MESH_FAULTS + tuple(
    Fault(property_id, *row, held_out=table is _HELD_OUT)
    for table in (_ROWS, _HELD_OUT)
    for property_id, rows in table.items()
    for row in rows
)
