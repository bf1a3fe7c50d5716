"""A file's tensor and sequence parallelism becomes cells on a mesh."""

from itertools import islice

import pytest

from gradoracle.backends.library import library
from gradoracle.cases import Variant
from gradoracle.configs.cases import cases_for
from gradoracle.configs.model import MESH
from gradoracle.configs.reach import reachable
from gradoracle.conformance.properties import all_properties
from gradoracle.engine.generation import Generator
from gradoracle.engine.selection import Selection
from gradoracle.errors import BadInput

pytestmark = pytest.mark.skipif(library("deepspeed").version != "0.20.3", reason="needs its AutoTP")
BASE = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 5}
TENSOR = {"tensor_parallel": {"autotp_size": 2}}


def cells(config):
    setups = [setup for ranks in config.accumulation for setup in config.setups(ranks)]
    return [(setup.variant, setup.ranks) for setup in setups if setup.property_id == MESH]


@pytest.mark.parametrize(
    ("settings", "ranks", "expected"),
    [
        (TENSOR, [2, 4], [("autotp", 2), ("autotp-replicas", 4)]),
        ({**TENSOR, "train_batch_size": 10}, [2], [("autotp", 2)]),
        ({**TENSOR, "train_batch_size": 15}, [6], [("autotp-replicas", 4)]),
        ({"tensor_parallel": {"autotp_size": 8}, "train_batch_size": 40}, [8], [("autotp", 4)]),
        ({"sequence_parallel_size": 3, "train_batch_size": 5}, [3], [("ulysses", 3)]),
        ({"sequence_parallel_size": 4, "data_parallel_size": 2}, [8], [("ulysses-replicas", 4)]),
        (
            {**TENSOR, "sequence_parallel_size": 2, "train_batch_size": 10},
            [4],
            [("autotp", 2), ("ulysses", 2)],
        ),
        ({"tensor_parallel": {"autotp_size": 1}, "sequence_parallel_size": 1}, [1, 2], []),
    ],
)
def test_the_sizes_give_the_ranks_and_the_cells(read, settings, ranks, expected):
    (config,) = read(BASE | settings).configs
    assert [*config.accumulation] == ranks
    assert cells(config) == expected


@pytest.mark.parametrize(
    ("settings", "ranks", "cause"),
    [
        (TENSOR, 3, "autotp_size: 3 ranks cannot be laid out with 2 along tensor"),
        ({"sequence_parallel_size": 2, "data_parallel_size": 2}, 2, "must be the number of ranks"),
        ({**TENSOR, "train_batch_size": 10, "gradient_clipping": "N/A"}, None, "gradient_clipping"),
        ({"sequence_parallel_size": -2}, None, "sequence_parallel_size"),
        ({"tensor_parallel": {"autotp_size": "two"}}, None, "autotp_size"),
    ],
)
def test_a_mesh_that_cannot_be_is_bad_input(read, settings, ranks, cause):
    with pytest.raises(BadInput, match=cause):
        read(BASE | settings, ranks=ranks)


def test_cases_on_the_mesh_hold_the_files_other_settings(read):
    zero = {"stage": 2, "overlap_comm": True, "round_robin_gradients": True}
    tensor = {"autotp_size": 2, "tp_overlap_comm": True, "preset_model": "llama"}
    data = {"gradient_clipping": 300.0, "zero_optimization": zero, "tensor_parallel": tensor}
    (config,), remarks = read(BASE | data, ranks=2)
    setup = config.setups(2)[-1]
    variant = Variant(name="", operation="mesh_steps", axes=("tensor",), max_ranks=None)
    strategy = cases_for(setup, all_properties()[MESH].space(variant, setup.dtype, 2))
    cases = [each.case for each in islice(Generator(strategy, "0", 6), 12)]
    assert {(case.limit, case.microbatches, case.mesh.tensor) for case in cases} == {(300, 5, 2)}
    assert all({"overlap_comm=true", "tp_overlap_comm=true"} <= case.traits for case in cases)
    assert {"over-limit" in case.traits for case in cases} == {False, True}
    said = {(each.kind, each.setting) for each in (*remarks, *config.scaling_remarks())}
    assert ("changed", "zero_optimization.round_robin_gradients") in said
    assert [name for kind, name in said if kind == "not exercised"] == [
        "tensor_parallel.preset_model"
    ]


def test_only_a_file_with_autotp_is_warned_of_its_faults(read):
    def warnings(settings):
        configs = read(BASE | {"zero_optimization": {"stage": 3}} | settings).configs
        faults = reachable(configs, Selection().deviations(), lambda known: True)
        return {fault.deviation.entry.id for fault in faults}

    assert "deepspeed-autotp-empty-shard-under-zero" in warnings(TENSOR) - warnings({})
    assert "deepspeed-autotp-overlap-views" not in warnings(TENSOR)


def test_accelerates_sizes_are_run_or_named(read):
    sizes = "num_processes: 4\nparallelism_config:\n  parallelism_config_{}_size: 2\n"
    engine = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n"
    (config,), _ = read(engine + sizes.format("sp"), "a.yaml", precision="bf16")
    assert cells(config) == [("ulysses-transformers-replicas", 4)]
    for axis in ("tp", "cp", "sp"):
        _, remarks = read("distributed_type: MULTI_GPU\n" + sizes.format(axis), "a.yaml")
        left = [each.setting for each in remarks if each.kind == "not exercised"]
        assert left == [f"parallelism_config.parallelism_config_{axis}_size"]
