"""The planted faults of model parallelism, each with the diagnosis that would be right for it."""

from benchmarks.planted import Fault, Kind

_Row = tuple[str, Kind, str] | tuple[str, Kind, str, str]
"""A name, a kind, a diagnosis or none, and what makes it subtle."""

_ONE_SHARD, _PER_SHARD = "norm of one shard", "replicated counted per shard"

_ROWS: dict[str, list[_Row]] = {
    "accumulation/mesh tensor": [
        ("an input's gradient is not reduced over tensor", Kind.SYNC, ""),
        (
            "a sum over tensor is summed again on the way back",
            Kind.FACTOR,
            "times the size of the tensor axis",
        ),
        (
            "a norm's gain is not reduced over its tokens' ranks",
            Kind.SYNC,
            "unreduced over tensor",
            "a norm, and shared tokens",
        ),
        ("every rank adds a row layer's bias", Kind.FACTOR, "", "a split block, and a bias"),
        ("an uneven shard's last row is lost", Kind.LOST, "", "a split layer, and an uneven size"),
        ("the softmax is over the local vocabulary", Kind.DENOMINATOR, ""),
        (
            "smoothing is spread over the local vocabulary",
            Kind.DENOMINATOR,
            "",
            "a split vocabulary, and smoothing",
        ),
    ],
    "accumulation/mesh sequence": [
        ("not reduced over sequence", Kind.SYNC, "unreduced over sequence"),
        ("averaged over sequence", Kind.FACTOR, "over the size of the sequence axis"),
        ("a token attends only to its own rank's tokens", Kind.AXIS, ""),
        (
            "each part of a sequence takes its own mean",
            Kind.DENOMINATOR,
            "",
            "a mean, and unequal parts",
        ),
    ],
    "accumulation/mesh pipeline": [
        ("tied weights are not summed", Kind.SYNC, "unreduced over pipeline"),
        (
            "tied weights are summed twice",
            Kind.FACTOR,
            "times the size of the pipeline axis",
            "tied, and on two ranks",
        ),
        ("divided by the stages' ranks too", Kind.FACTOR, "over the size of the pipeline axis"),
        ("the last microbatch never comes back through the pipeline", Kind.LOST, ""),
        (
            "a short round of microbatches loses its last one",
            Kind.LOST,
            "",
            "a pipeline, and a short round",
        ),
        (
            "a second call divides the first one's gradient again",
            Kind.FACTOR,
            "",
            "two calls, of several microbatches",
        ),
    ],
    "accumulation/mesh expert": [
        ("not reduced over expert", Kind.SYNC, "unreduced over expert"),
        (
            "experts are divided by their own replicas only",
            Kind.FACTOR,
            "times the size of the expert axis",
        ),
        (
            "an idle expert keeps the last step's gradient",
            Kind.STALE,
            "",
            "an expert used in one step, and idle in the next",
        ),
    ],
    "accumulation/mesh shard-tensor": [
        ("not reduced over shard", Kind.SYNC, "unreduced over shard"),
        ("summed over shard", Kind.FACTOR, "times the size of the shard axis"),
    ],
    "accumulation/mesh pipeline-data": [
        ("not reduced over data", Kind.SYNC, "unreduced over data"),
    ],
    "accumulation/mesh data-expert": [
        ("experts are not reduced over data", Kind.SYNC, "unreduced over data"),
    ],
    "clipping/mesh tensor": [
        ("the norm is not reduced over tensor", Kind.SYNC, _ONE_SHARD),
        ("a replicated parameter counts once for each shard", Kind.FORMULA, _PER_SHARD),
        ("shards' norms are joined as a 2-norm", Kind.FORMULA, "", "split layers, and p ≠ 2"),
    ],
    "clipping/mesh pipeline": [
        ("the norm is not reduced over pipeline", Kind.SYNC, "norm of one stage"),
        (
            "a tied weight counts twice in the norm",
            Kind.FORMULA,
            _PER_SHARD,
            "tied, and on two ranks",
        ),
        ("the stages' inf-norms are added", Kind.FORMULA, "", "stages, and the inf-norm"),
        ("the norm sees only a rank's first stage", Kind.LOST, "", "a norm, and virtual stages"),
        ("only the stage that overflows skips", Kind.SYNC, "", "a loss scale, and an overflow"),
    ],
    "clipping/mesh expert": [
        ("the norm is not reduced over expert", Kind.SYNC, _ONE_SHARD),
        ("a dense parameter counts once for each rank of experts", Kind.FORMULA, _PER_SHARD),
        ("experts are not clipped", Kind.ORDER, "", "experts, and a norm over the limit"),
    ],
    "clipping/mesh shard-tensor": [
        ("the norm is not reduced over shard", Kind.SYNC, _ONE_SHARD),
        ("the norm loses an uneven shard's last row", Kind.LOST, "", "a norm, and uneven shards"),
    ],
    "clipping/mesh pipeline-data": [
        ("the norm is reduced over the replicas too", Kind.FORMULA, _PER_SHARD),
    ],
    "tiling/parallel-layer tensor": [
        ("an input's gradient is not reduced over tensor", Kind.SYNC, ""),
        ("every rank adds a row layer's bias", Kind.FACTOR, "", "a row layer, and a bias"),
        ("another shard's token sends its gradient to row 0", Kind.AXIS, ""),
        (
            "the padding row is a local index",
            Kind.AXIS,
            "",
            "a padding row, and a token at that index",
        ),
    ],
    "tiling/parallel-loss tensor": [
        ("the softmax is over the local vocabulary", Kind.DENOMINATOR, ""),
        ("each shard subtracts its own largest logit", Kind.SYNC, ""),
        (
            "a shard's first class is its index times its own size",
            Kind.AXIS,
            "",
            "uneven shards, and a label in the last",
        ),
        ("smoothing is spread over the local vocabulary", Kind.DENOMINATOR, ""),
    ],
}

MESH_FAULTS = tuple(
    Fault(property_id, name, kind, *subtle, diagnosis=diagnosis)
    for property_id, rows in _ROWS.items()
    for name, kind, diagnosis, *subtle in rows
)
