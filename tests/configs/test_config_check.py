"""From settings to cases, warnings, a repair and an exit status."""

from contextlib import nullcontext
from itertools import islice

import pytest

from gradoracle.backends.deepspeed.settings import STAGE
from gradoracle.backends.library import library
from gradoracle.cases.counterexample import Counterexample
from gradoracle.configs import bench, check
from gradoracle.configs.cases import cases_for, refit
from gradoracle.configs.reach import reachable
from gradoracle.configs.repair import find_repair
from gradoracle.engine.generation import Generator
from gradoracle.engine.selection import Selection
from gradoracle.errors import ExitStatus
from gradoracle.reports.model import Report
from gradoracle.strategies import Space

OVERLAP = "zero_optimization.overlap_comm"
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FP16 = {"enabled": True}
pinned = pytest.mark.skipif(library("deepspeed").version != "0.20.3", reason="needs its faults")


@pytest.fixture
def engine(read):
    def engine(stage, zero=(), **settings):
        data = {"train_micro_batch_size_per_gpu": 1, **settings}
        return read({**data, "zero_optimization": {"stage": stage, **dict(zero)}}).configs[0]

    return engine


@pytest.fixture
def run(save, pool, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(check, "RankPool", lambda *arguments: nullcontext(pool))
    monkeypatch.setattr(bench, "_SHRINK_SECONDS", 0)

    def run(content, name="config.json", **flags):
        status = check.check_config(save(content, name), tmp_path / "out", examples=4, **flags)
        return status, capsys.readouterr().out, Report.read(tmp_path / "out" / "report.json")

    return run


def drawn(setup):
    strategy = cases_for(setup, Space(dtype=setup.dtype, world_size=2))
    return [each.case for each in islice(Generator(strategy, "0", 16), 16)]


def warnings(config, version="0.20.3"):
    faults = reachable([config], Selection().deviations(), lambda d: d.may_hold_on(version))
    return [fault.deviation.entry.id for fault in faults]


def test_cases_hold_the_settings_and_need_no_unusual_code(engine):
    settings = {"gradient_clipping": 0.3, "gradient_accumulation_steps": 5}
    cases = drawn(engine(2, {"overlap_comm": True}, **settings).setups(2)[0])
    assert {(c.limit, c.microbatches, c.options["overlap_comm"]) for c in cases} == {(0.3, 5, True)}
    assert {"over-limit" in case.traits for case in cases} == {False, True}
    assert not any(c.traits & {"unused-parameter", "inspected", "non-finite"} for c in cases)
    assert not any(case.shapes in (((1,),), ((2,),)) for case in cases)


def test_float16_cases_overflow_and_let_the_scale_grow(engine):
    cases = drawn(engine(2, fp16=FP16).setups(2)[0])
    assert any("non-finite" in case.traits for case in cases)
    assert any({"loss_scaling=growing", "several-steps"} <= case.traits for case in cases)


def test_a_failing_case_carries_over_to_other_settings(engine):
    config = engine(2, {"overlap_comm": True})
    case = drawn(config.setups(2)[0])[0]
    moved = refit(case, config.changed({OVERLAP: False}).setups(2)[0])
    assert moved.windows is case.windows
    assert moved.options == {**case.options, "overlap_comm": False}
    assert refit(case, config.changed({"bf16.enabled": True}).setups(2)[0]) is None


def test_warnings_follow_the_settings(engine):
    stale_norm = "deepspeed-offload-norm-ignores-edit"
    assert stale_norm in warnings(engine(2, OFFLOAD))
    assert stale_norm not in warnings(engine(2))
    assert stale_norm not in warnings(engine(3, OFFLOAD))
    assert stale_norm in warnings(engine(3, OFFLOAD), "0.18.9")


@pinned
def test_warnings_are_sentences_and_tiling_comes_last(run, tmp_path):
    settings = {"train_batch_size": 2, "zero_optimization": {"stage": 2, **OFFLOAD}}
    status, text, report = run(settings, ranks=1)
    lines = [line for line in text.splitlines() if line.startswith("WARNING")]
    assert status == ExitStatus.CONFORMS
    assert lines[0].startswith("WARNING With optimizer offload, a gradient set by safe_set_full")
    (tiling,) = (line for line in lines if "tiling" in line)
    assert "If your code calls deepspeed's tiling functions" in tiling
    assert "deepspeed's optimizer functions" in text
    assert sum("tiling-" in remark for _, remark in report.runs[0].remarks) > 2
    assert not any("Workaround" in note for result in report.results for note in result.notes)
    page = (tmp_path / "out" / "report.html").read_text()
    assert "safe_set_full_grad" in page.split('<section id="config">')[1].split("</section>")[0]


@pytest.mark.parametrize(
    ("plugin", "precision", "override"),
    [
        ("fsdp_sharding_strategy: 2, fsdp_use_orig_params: false", "fp16", "ShardedGradScaler"),
        ("fsdp_version: 2, fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP", "bf16", "are GPUs"),
    ],
)
def test_the_fsdp_plugin_gets_a_verdict_and_its_overrides_are_shown(
    run, plugin, precision, override
):
    launch = f"distributed_type: FSDP\nnum_processes: 1\nmixed_precision: {precision}\n"
    status, text, report = run(f"{launch}fsdp_config: {{{plugin}}}\n", "a.yaml", accumulation=2)
    assert status == ExitStatus.CONFORMS
    sharded = [result for result in report.results if result.variant.endswith("-plugin")]
    assert [result.status for result in sharded] == ["pass", "pass"]
    assert override in text
    assert all(override in " ".join(result.notes) for result in sharded)


def test_hybrid_sharding_with_one_device_in_a_node_fails(run):
    launch = "distributed_type: FSDP\nnum_processes: 2\nnum_machines: 2\n"
    plugin = "fsdp_config: {sharding_strategy: HYBRID_SHARD, auto_wrap_policy: SIZE_BASED_WRAP}\n"
    status, text, _ = run(launch + plugin, "a.yaml", accumulation=1)
    assert status == ExitStatus.FAILED
    assert "KNOWN torch-fsdp1-hybrid-one-device-unreduced" in text
    assert 'FIX it passes with fsdp_sharding_strategy: "FULL_SHARD"' in text


def test_an_unsaid_number_of_processes_is_not_taken_for_one_device_in_a_node(read):
    launch = "distributed_type: FSDP\nnum_machines: 2\nfsdp_config: {sharding_strategy: 4}\n"
    (config,) = read(launch, "a.yaml").configs
    assert (config.settings["one_device_per_node"], [*config.accumulation]) == (False, [1, 2])


@pytest.mark.parametrize(
    ("passes", "changes"),
    [
        (lambda c: c.stage != 2 or not c.settings[OVERLAP], ({OVERLAP: False},)),
        (lambda c: c.stage == 1, ({STAGE: 1},)),
        (lambda c: c.stage == 0 and not c.settings[OVERLAP], ({OVERLAP: False}, {STAGE: 0})),
        (lambda c: False, ()),
    ],
)
def test_the_repair_is_the_fewest_and_mildest_changes(engine, passes, changes):
    assert find_repair(engine(2, {"overlap_comm": True}), passes) == changes


def test_a_threshold_that_no_run_reaches_is_not_reached_here(engine):
    config = engine(3, {"sub_group_size": 1e14}, fp16=FP16 | {"loss_scale_window": 10**9})
    options = config.setups(2)[0].options
    assert (options["loss_scaling"], options["sub_group_size"]) == (("dynamic",), (4096,))
    assert options["reduce_bucket_size"] == (4096, 24, 4)


def test_a_default_follows_the_stage_in_a_repair(engine):
    def overlap(zero):
        return engine(3, zero).changed({STAGE: 2}).setups(2)[0].options["overlap_comm"]

    assert (overlap({}), overlap({"overlap_comm": True})) == ((False,), (True,))


@pinned
def test_auto_precision_shows_the_float16_fault_and_its_repair(run, tmp_path):
    logs = tmp_path / "logs"
    settings = {
        "train_batch_size": "auto",
        "fp16": {"enabled": "auto", "loss_scale": 128},
        "bf16": {"enabled": "auto"},
        "csv_monitor": {"enabled": True, "output_path": str(logs)},
    }
    status, text, report = run(settings, ranks=1)
    assert status == report.exit_status == ExitStatus.FAILED
    assert "it passes with zero_optimization.stage: 1\n" in text
    assert "It was right in bfloat16 and float32" in text
    finding = next(finding for result in report.results for finding in result.findings)
    assert "stage0-loss-scale" in finding.deviation
    assert Counterexample.read(tmp_path / "out" / finding.counterexample).case["loss_scale"] == 128
    assert not logs.exists()


@pinned
def test_a_scale_is_blamed_only_if_it_grows_and_the_fix_names_no_cap(run):
    settings = {"train_batch_size": 2, "zero_optimization": {"stage": 2}}
    status, text, _ = run(settings | {"fp16": FP16 | {"loss_scale_window": 10**9}}, ranks=1)
    assert status == ExitStatus.CONFORMS
    assert "growing-loss-scale" not in text
    status, text, _ = run(settings | {"fp16": FP16 | {"loss_scale_window": 1}}, ranks=1)
    assert status == ExitStatus.FAILED
    assert "FIX it passes with a static fp16.loss_scale that suits your model\n" in text


@pinned
def test_autotp_at_stage_0_clips_by_one_shard_and_stage_1_is_the_fix(run):
    config = {"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1}
    config |= {"gradient_accumulation_steps": 1, "gradient_clipping": 1.0}
    config |= {"bf16": {"enabled": True}, "tensor_parallel": {"autotp_size": 2}}
    status, text, _ = run(config)
    assert status == ExitStatus.FAILED
    assert "KNOWN deepspeed-stage0-norm-loses-marks" in text
    assert "FIX it passes with zero_optimization.stage: 1" in text
