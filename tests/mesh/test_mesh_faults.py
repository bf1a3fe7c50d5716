"""Each fault of a mesh is caught on whichever rank it is, and named."""

from dataclasses import replace

import numpy as np
import pytest
from in_process import signatures

from gradoracle.cases import Mesh, Observation
from gradoracle.cases.mesh_network import MeshNetwork, Table
from gradoracle.cases.mesh_steps import Work

from .small_cases import ACCUMULATION, CLIPPING, dense, linear_case, unit
from .unsharded import observed_on_ranks, verdict_of

HEAD, UP = "gradient/step0/head.weight", "gradient/step0/block0.up.weight"


def changed(case, output, by_rank, witnesses=None):
    """The signatures if each rank in `by_rank` reports another value for one output."""
    seen = observed_on_ranks(case)
    for rank, values in by_rank.items():
        outputs = {**seen[rank].outputs, output: np.array(values, dtype=np.float32)}
        seen[rank] = Observation(outputs, witnesses or {})
    verdict = verdict_of(CLIPPING if case.clip != "none" else ACCUMULATION, case, seen)
    return signatures(verdict)


def split_case(mesh, inputs, labels, **fields):
    """A replicated block, and a head whose two rows the ranks share."""
    case = linear_case(mesh, inputs, labels, (unit(),), clip="norm", norm_type=1.0, **fields)
    return replace(case, network=replace(case.network, split_vocabulary=True))


@pytest.mark.parametrize(
    ("norms", "signature"),
    [
        ((17, 18), "norm: norm of one shard"),
        ((35, 35), "norm: replicated counted per shard"),
        ((42, 42), "norm: times the size of the tensor axis"),
    ],
)
def test_a_norm_over_tensor_ranks(norms, signature):
    # The head's rows have the gradients 3 and 4, and each weight of the block 7.
    case = split_case(Mesh(tensor=2), [-6, -8], [0, 1])
    assert changed(case, "norm/step0", {0: 21, 1: 21}) == set()
    assert signature in changed(case, "norm/step0", dict(enumerate(norms)))


def test_the_norm_of_one_stage():
    case = split_case(Mesh(pipeline=2), [-6, -8], [0, 1], stages=2)
    assert "norm: norm of one stage" in changed(case, "norm/step0", {0: 14, 1: 7})


def test_a_difference_in_the_last_bit_of_the_last_rank_fails():
    case = linear_case(Mesh(data=3), [-1, -2, -4], [0, 0, 0])
    off = np.nextafter(observed_on_ranks(case)[2].outputs[HEAD], np.float32([[9], [0]]))
    assert "gradient: ranks disagree" in changed(case, HEAD, {2: off})


@pytest.mark.parametrize(("ranks", "is_named"), [((1, 3, 5), True), ((1, 3), False)])
def test_copies_are_rounded_apart_only_if_the_replicas_of_each_agree(ranks, is_named):
    case = linear_case(Mesh(data=3, tensor=2), [-1, -2, -4], [0, 0, 0])
    off = np.nextafter(observed_on_ranks(case)[0].outputs[HEAD], np.float32([[9], [0]]))
    found = changed(case, HEAD, dict.fromkeys(ranks, off))
    assert "gradient: ranks disagree" in found
    assert ("gradient: copies rounded apart" in found) == is_named


@pytest.mark.parametrize(
    ("axis", "means"), [("data", (1.5, 1.5, 6, 6)), ("shard", (2.5, 5, 2.5, 5))]
)
def test_the_axis_that_was_not_reduced_is_named(axis, means):
    case = linear_case(Mesh(data=2, shard=2), [-1, -2, -4, -8], [0] * 4)
    found = changed(case, HEAD, {rank: [[mean], [0]] for rank, mean in enumerate(means)})
    assert {each for each in found if "unreduced" in each} == {f"gradient: unreduced over {axis}"}


def test_a_tied_table_that_keeps_one_stages_part():
    network = MeshNetwork(embedding=Table(weight=dense([1], [3]).weight))
    case = linear_case(Mesh(), [0], [1])
    case = replace(
        case,
        mesh=Mesh(pipeline=2),
        stages=2,
        network=network,
        inputs=None,
        token_ids=case.labels * 0,
    )
    output = "gradient/step0/embedding.weight"
    assert observed_on_ranks(case)[1].outputs[output].tolist() == [[-3], [-1]]
    found = changed(case, output, {0: [[-3], [0]], 1: [[0], [-1]]})
    assert "gradient: unreduced over pipeline" in found


def test_an_earlier_call_that_is_divided_again():
    case = linear_case(
        Mesh(pipeline=2),
        [-2] * 4,
        [0] * 4,
        (unit(),),
        stages=2,
        calls=2,
        options={"scale_grads": True},
    )
    whole, division = Work.WHOLE_BACKWARD, (Work.DIVISION, 0, 0)
    work = [(whole, 0, 0), (whole, 0, 1), division, (whole, 0, 2), (whole, 0, 3), division]
    witnesses = {"work/step0": np.array(work)}
    assert "gradient: divided again" in changed(case, UP, {0: [[1.5]]}, witnesses)
    assert "gradient: divided again" not in changed(case, UP, {0: [[1.25]]}, witnesses)
