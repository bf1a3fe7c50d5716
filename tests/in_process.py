"""Put a plain function through a property's strategy and verdict, without ranks."""

from itertools import islice

import numpy as np

from gradoracle.cases import Observation, Variant
from gradoracle.conformance.generation import Generator
from gradoracle.conformance.properties import all_properties


def variant_for(property_id, **facts):
    return Variant(name="test", operation=all_properties()[property_id].operation.name, **facts)


def cases_of(property_id, count, dtype="float32", world_size=1, seed="0", **facts):
    checks = all_properties()[property_id]
    space = checks.space(variant_for(property_id, **facts), dtype, world_size)
    return [drawn.case for drawn in islice(Generator(checks.cases(space), seed, count), count)]


def verdicts(property_id, implementation, count, dtype="float32", world_size=1, **facts):
    """`implementation(case)` returns one rank's outputs, or a list with each rank's."""
    judge = all_properties()[property_id].judge(variant_for(property_id, **facts), dtype)
    for case in cases_of(property_id, count, dtype, world_size, **facts):
        with np.errstate(all="ignore"):
            returned = implementation(case)
        yield case, judge(case, observations(returned, world_size))


def observations(returned, world_size=1):
    ranks = returned if isinstance(returned, list) else [returned] * world_size
    return [
        Observation({name: None if v is None else np.asarray(v) for name, v in outputs.items()})
        for outputs in ranks
    ]


def signatures(property_id, implementation, count, *arguments, **facts):
    """Every description of every first mismatch."""
    found = verdicts(property_id, implementation, count, *arguments, **facts)
    return {s for _, verdict in found for m in verdict.mismatches[:1] for s in m.signatures}
