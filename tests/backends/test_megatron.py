"""The patches that a CPU needs end with their case, and Megatron's faults have right values."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gradoracle.backends import Context, megatron
from gradoracle.backends.megatron.device import NOTES, patched_for
from gradoracle.cases import FORMATS, Facts
from gradoracle.cases.counterexample import Counterexample
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.engine.plan import runnable_cells
from gradoracle.oracle.mesh.pieces import expect_parallel_loss, layer_outputs
from gradoracle.oracle.mesh.routing import Router
from gradoracle.oracle.rounding import EXACT, Perturbed
from gradoracle.ranks.pool import RankPool

KNOWN = Path(megatron.__file__).parent / "known"


def stored(name):
    return Counterexample.read(KNOWN / f"{name}.json")


def state_of_torch():
    return dict(vars(torch.cuda)), dist.all_to_all_single, torch.zeros(1).type()


def test_the_patches_end_with_the_case_even_if_it_raises():
    def case():
        with patched_for(Context()):
            assert torch.zeros(1, device="cuda").cuda().type() == "torch.cuda.FloatTensor"
            assert torch.cuda.current_device() == "cpu"
            raise ZeroDivisionError

    with patched_for(Context()):
        pass  # Its first use imports more of torch.
    before = state_of_torch()
    with pytest.raises(ZeroDivisionError):
        case()
    assert state_of_torch() == before


def test_cuda_gets_no_patch():
    before = state_of_torch()
    with patched_for(Context(device="cuda:0")) as notes:
        assert (notes, state_of_torch()) == ((), before)


@pytest.mark.parametrize(
    ("name", "loss", "gradient"),
    [
        ("local-smoothing", np.log(4), [-0.45, 0.15, 0.15, 0.15]),
        ("smoothing-log-of-zero", 16, [0.125, -0.125]),
        ("fused-loss-bfloat16", np.log1p(1 / np.e), [-1 / (1 + np.e), 1 / (1 + np.e)]),
    ],
)
def test_the_right_loss(name, loss, gradient):
    case = ParallelLossCase.from_json(stored(name).case)
    right = expect_parallel_loss(case, EXACT, Facts(conventions={"smoothing": "other-classes"}))
    np.testing.assert_allclose(right["loss"], [loss])
    np.testing.assert_allclose(right["logits_grad"], [gradient])


def test_a_frozen_layers_bias_has_a_gradient():
    case = ParallelLayerCase.from_json(stored("frozen-column-bias").case)
    assert layer_outputs(case, EXACT)["grad/layer.bias"].tolist() == [1, 1]


@pytest.mark.skipif(not find_spec("megatron"), reason="needs megatron-core")
def test_real_ranks_show_what_the_models_predict_and_name_the_patches():
    names = ("local-smoothing", "uninitialized-norm", "whole-experts-unreduced")
    with RankPool("cpu", timeout=300) as ranks:
        cells = {r.cell.id: r for r in runnable_cells("megatron", ranks.load("megatron"), 2, "cpu")}
        for example in map(stored, names):
            cell = cells[example.cell.id]
            case = cell.prop.operation.case_type.from_json(example.case)
            seen = ranks.run("megatron", cell.variant_index, 2, case)
            first, *_ = cell.prop.judge(cell.variant, "float32")(case, seen).mismatches
            assert example.signature in first.signatures
            assert all(set(NOTES) <= set(each.notes) for each in seen)
            assert any("router" in note for note in seen[0].notes) == ("experts" in case.traits)


@pytest.mark.parametrize(("lead", "followed"), [(2.0**-8, True), (2.0**-4, False)])
def test_a_router_may_choose_either_of_two_probabilities_that_round_alike(lead, followed):
    case = MeshStepsCase.from_json(stored("whole-experts-unreduced").case)
    case, second = replace(case, dtype="bfloat16"), np.array([0.0, 1.0]) + np.zeros((1, 1, 2, 2))
    rounding = Perturbed(dict.fromkeys(("store", "accumulate"), FORMATS["bfloat16"]), seed=0)
    router = Router(case, 0, Facts(witnesses=[{"routing/step0/block0": second}]))
    chosen = router(0, rounding.lift(lead * (1 - second[None])), 1)
    assert np.array_equal(chosen[0], second) == followed
