"""Scripts whose model is split over real ranks, through the command."""

import pytest
from audit.launching import SCRIPTS, launch, needs


def audited(folder, script, words, *options):
    axes = sum(axis in words.split() for axis in ("pipeline", "data", "tensor"))
    arguments = ("audit", "--steps=2", *options, SCRIPTS / script, *words.split())
    return launch(folder, *arguments, ranks=2**axes)


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("tensor gain sums-gain clip", None),
        ("tensor sequence own-means", "weights: mean of means"),
        ("tensor gain", "ranks: not reduced"),
        ("tensor data bf16", None),
        ("pipeline tied clip", None),
        ("pipeline interleaved scales", "weights: divided twice by microbatches"),
        ("pipeline 1f1b clip own-norm", "clipping: wrong factor"),
        ("pipeline halves", "flow: changed between stages"),
        ("pipeline data 1f1b clip", None),
        ("pipeline tensor", None),
    ],
)
def test_torch(tmp_path, words, fault):
    audited(tmp_path, "split.py", words).check(fault)


def test_a_tensor_parallel_group_must_share_its_data(tmp_path):
    run = audited(tmp_path, "split.py", "tensor own-data")
    assert set(run.statuses) == {1}
    assert "gradient: replicated input differs" in {found["signature"] for found in run.findings}


def test_a_backward_pass_in_two_halves_is_refused(tmp_path):
    run = audited(tmp_path, "split.py", "pipeline zero-bubble interleaved")
    assert set(run.statuses) == {3}
    assert "zero-bubble" in run.output


@needs("deepspeed")
@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ("pipeline 0", None),
        ("pipeline 1 data twice", "weights: divided twice by microbatches"),
        ("tensor 0 clip", None),
        ("tensor 2 bf16 twice", "weights: divided twice by microbatches"),
    ],
)
def test_deepspeed(tmp_path, words, fault):
    objective = "--objective=mean-of-means"
    audited(tmp_path, "split_deepspeed.py", f"deepspeed {words}", objective).check(fault)
