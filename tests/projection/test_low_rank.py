"""Low-rank projection: its formulas, and how far a basis may turn."""

import numpy as np
import pytest

from gradoracle.cases import FORMATS
from gradoracle.cases.low_rank import LowRankCase, Projection
from gradoracle.cases.normalization_steps import AdamGroup
from gradoracle.oracle.projection.low_rank import from_low_rank, low_rank_adam_step, to_low_rank
from gradoracle.oracle.rounding import Perturbed
from gradoracle.oracle.rounding.subspaces import flaw_of_leading_vectors

FLOAT32 = Perturbed(dict.fromkeys(("store", "accumulate", "decompose"), FORMATS["float32"]), 0)


def leading_eigenvectors(gram, rank):
    return np.linalg.eigh(gram)[1][:, ::-1][:, :rank]


@pytest.mark.parametrize("side", ["shorter", "longer", "both"])
@pytest.mark.parametrize("shape", [(1, 2), (5, 3), (3, 5), (4, 4)])
def test_there_and_back_loses_exactly_the_trailing_singular_values(shape, side):
    gradient = np.random.default_rng(0).normal(size=shape)
    grams = {"left": gradient @ gradient.T, "right": gradient.T @ gradient}
    for rank in range(1, min(shape) + 1):
        sides = Projection(rank=rank, side=side).sides(shape)
        basis = {each: leading_eigenvectors(grams[each], rank) for each in sides}
        lost = gradient - from_low_rank(to_low_rank(gradient, basis), basis, 2) / 2
        trailing = np.linalg.svd(gradient, compute_uv=False)[rank:]
        assert np.sum(lost**2) == pytest.approx(np.sum(trailing**2))


@pytest.mark.parametrize(("place", "weight"), [("before", 2 - 3), ("after", (4 - 3) / 2)])
def test_the_decay_acts_on_the_whole_weight_unscaled(place, weight):
    group = AdamGroup(lr=1.0, weight_decay=0.5, epsilon=0)
    state = {"weight": np.full((1, 1), 4.0)}
    options = {"restore": lambda change: 3 * change, "decay_place": place}
    after = low_rank_adam_step(state, np.full((1, 1), 5.0), 1, group, **options)
    assert after["weight"].item() == pytest.approx(weight)


@pytest.mark.parametrize(
    ("values", "towards", "angle", "accepted"),
    [
        ((1, 0.5, 0), 1, 1e-6, True),
        ((1, 0.5, 0), 1, 1e-5, False),
        ((1, 0.999, 0), 1, 1e-3, True),
        ((1, 0.999, 0), 1, 1e-2, False),
        ((1, 1, 0), 1, 1.0, True),
        # A tie frees the basis only within the tied vectors.
        ((1, 1, 0), 2, 1e-5, False),
        ((0, 0, 0), 2, 1.0, True),
    ],
)
def test_the_allowed_turn_follows_the_gap(values, towards, angle, accepted):
    vector = np.cos(angle) * np.eye(3)[0] + np.sin(angle) * np.eye(3)[towards]
    flaw = flaw_of_leading_vectors(FLOAT32.lift(vector[:, None]), np.diag(values).astype(float))
    assert (flaw is None) == accepted


def test_the_right_span_is_not_enough():
    skewed = FLOAT32.lift(np.array([[1, 1e-4], [0, 1]]))
    assert "not orthonormal" in flaw_of_leading_vectors(skewed, np.eye(2))


@pytest.mark.parametrize("gradients", [(), (np.ones(2),), (np.ones((1, 2)), np.ones((2, 1)))])
def test_a_case_needs_matrices_of_one_shape(gradients):
    with pytest.raises(ValueError, match="matrices of one shape"):
        LowRankCase(dtype="float32", gradients=gradients, projection=Projection(rank=1))
