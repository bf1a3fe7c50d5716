"""Files as people write them, and files that cannot be read."""

import json

import pytest

from gradoracle.backends.deepspeed.settings import write_settings
from gradoracle.configs.reading import read_config
from gradoracle.errors import BadInput, CouldNotCheck

PLAIN = """{
  "bf16": {"enabled": true},
  "gradient_clipping": 0.5,
  "zero_optimization": {"stage": 2, "reduce_bucket_size": 500000000}
}
"""
LAUNCH = "distributed_type: DEEPSPEED\nnum_processes: 8\n"
LINK = LAUNCH + "deepspeed_config:\n  deepspeed_config_file: configs/ds.json\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="config.json"):
        if isinstance(content, dict):
            content = json.dumps(content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path)

    return read


def remarks(config, kind):
    found = (*config.remarks, *config.scaling_remarks())
    return {remark.setting: remark.text for remark in found if remark.kind == kind}


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("500000000}", "5e8,},"),
        "# a title\n" + PLAIN.replace("0.5,", "0.5, // why\n /* more */"),
        PLAIN.replace('"bf16"', "bfloat16").replace("true", '"true"'),
    ],
)
def test_spellings_that_mean_the_same(read, content):
    assert read(content).settings == {
        "bf16.enabled": True,
        "gradient_clipping": 0.5,
        "zero_optimization.stage": 2,
        "zero_optimization.reduce_bucket_size": 500_000_000,
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", PLAIN.replace('"stage":', '"stage"'), "line 4: not valid JSON"),
        ("a.json", PLAIN[:-3], "line 4"),
        ("a.json", PLAIN.replace("0.5,", "0.5, /* open"), "line [3-6]"),
        ("a.json", PLAIN.replace('"stage": 2', '"stage": 4'), "line 4: .*stage must be 0, 1, 2"),
        ("a.json", PLAIN.replace("0.5", "-1"), "line 3: gradient_clipping must be a finite"),
        ("a.json", PLAIN.replace("true", '"sure"'), "line 2: bf16.enabled must be true or false"),
        ("a.json", PLAIN.replace("gradient_clipping", "bf16"), "line 2 or 3: bf16 is repeated"),
        ("a.json", PLAIN.replace("0.5,", '0.5, "fp16": {"enabled": true},'), "both be true"),
        ("a.json", PLAIN.replace('{"enabled": true}', "true"), "line 2: bf16 must be a section"),
        ("a.json", b'{\n"a": "\xe9"}', "line 2 is not UTF-8"),
        ("a.json", '{"prescale_gradients": "false"}', "without quotes"),
        ("a.json", '{"train_batch_size": 6, "train_micro_batch_size_per_gpu": 4}', "multiple"),
        ("a.json", '{"name": "a package"}', "not a DeepSpeed or Accelerate config"),
        ("a.json", "", "no section of settings"),
        ("a.json", "[" * 5000, "nested too deeply"),
        ("a.yaml", LAUNCH + "\tdebug: false\n", "line 3: not valid YAML"),
        ("a.yaml", LAUNCH + "debug: !!python/name:os.getcwd\n", "line 3: not valid YAML"),
        ("a.yaml", LAUNCH + "mixed_precision: half\n", "line 3: mixed_precision must be one of"),
        ("a.yaml", LINK, "line 4: .* names configs/ds.json, and there is no such file"),
        ("a.yaml", LINK + "  zero_stage: 2\n", "line 5: .*zero_stage cannot stand beside"),
    ],
    ids=range(20),
)
def test_an_unreadable_file_names_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(BadInput, match=message):
        read(content, name)


def test_every_auto_is_settled_and_said(read):
    config = read(
        {
            "fp16": {"enabled": "auto"},
            "bf16": {"enabled": "auto"},
            "gradient_clipping": "auto",
            "gradient_accumulation_steps": "auto",
            "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
        }
    )
    step = config.setups()[0]
    assert (step.dtype, step.limit, step.microbatches) == ("bfloat16", 1.0, (1, 2, 3, 4))
    assert len(remarks(config, "assumed").keys() - {"ranks"}) == 5


def test_batch_sizes_give_the_ranks(read):
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 32}
    config = read({"train_batch_size": 1024, **sizes})
    assert (config.ranks, config.world_sizes) == (16, (4,))
    assert remarks(config, "changed") == {
        "ranks": "16 became 4",
        "gradient_accumulation_steps": "32 became 8",
    }


def test_only_listed_settings_reach_the_engine(read):
    config = read(
        {
            "tensorboard": {"enabled": True, "output_path": "SECRET"},
            "optimizer": {"type": "SECRET.Optimizer"},
            "gradient_cliping": 1,
            "communication_data_type": "fp32",
            "zero_optimization": {
                "stage": 3,
                "reduce_scatter": False,
                "param_persistence_threshold": 0,
                "zero_quantized_gradients": True,
                "offload_optimizer": {"device": "nvme", "nvme_path": "SECRET"},
            },
        }
    )
    options = {name: values[0] for name, values in config.setups()[0].options.items()}
    written = {}
    write_settings(written, options | {"tensorboard.output_path": "SECRET"})
    zero = written["zero_optimization"]
    assert "SECRET" not in json.dumps(written)
    assert written["communication_data_type"] == "fp32"
    assert (zero["reduce_scatter"], zero["overlap_comm"]) == (False, True)
    assert zero["stage3_param_persistence_threshold"] == 0
    assert zero["offload_optimizer"]["device"] == "cpu"
    left_out = remarks(config, "not exercised")
    assert "did you mean gradient_clipping?" in left_out.pop("gradient_cliping")
    assert set(left_out) == {
        "optimizer",
        "zero_optimization.zero_quantized_gradients",
        "zero_optimization.offload_optimizer.device",
    }


def test_an_accelerate_file_with_its_own_deepspeed_settings(read):
    plugin = "deepspeed_config:\n  zero_stage: 3\n  gradient_clipping: 5e-1\n"
    config = read(LAUNCH + "mixed_precision: fp16\n" + plugin, "a.yaml")
    assert config.describe() == "ZeRO stage 3, float16, dynamic loss scale, clipping at 0.5"
    assert (config.backend, config.ranks) == ("accelerate", 8)
    assert config.spell({"zero_optimization.stage": 2}) == "zero_stage: 2"


def test_an_accelerate_file_that_points_to_a_deepspeed_file(read):
    direct = read(PLAIN, "configs/ds.json")
    assert read(LINK, "configs/launch.yaml").settings == direct.settings


def test_a_bare_no_is_a_word(read):
    config = read("distributed_type: NO\nmixed_precision: no\n", "a.yaml")
    assert config.describe() == "one process, mixed_precision no"


@pytest.mark.parametrize("kind", ["MEGATRON_LM", "FSDP"])
def test_what_is_not_covered_does_not_pass(read, kind):
    with pytest.raises(CouldNotCheck, match="covered"):
        read(f"distributed_type: {kind}\n", "a.yaml")
