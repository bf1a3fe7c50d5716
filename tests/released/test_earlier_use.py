"""An adapter, pytest options and files of release 0.1, all in one run."""

import subprocess
import sys
from pathlib import Path

from gradoracle.backends.loading import load
from gradoracle.reports.model import Report

STORED = Path(__file__).parents[1] / "reports/schema1"


def test_they_work_together_unchanged(tmp_path):
    options = [
        f"backend={Path(__file__).with_name('adapter.py')}:Earlier",
        *("family=clipping", "dtype=float32", "dtype=float16", "world-size=1", "zero-stage=2"),
        *("match=global-norm", "device=cpu", "profile=quick", "examples=6", "seed=3"),
        *(f"known={STORED / 'suggested-deviations.toml'}", "no-known", f"baseline={STORED}"),
        *("strict-range", "optional", "out=out", "timeout=300"),
    ]
    suite = [sys.executable, "-m", "pytest", "--pyargs", "gradoracle.conformance"]
    flags = (f"--gradoracle-{option}" for option in options)
    done = subprocess.run([*suite, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert {r.id: r.status for r in Report.read(tmp_path / "out/report.json").results} == {
        "clipping/global-norm[earlier-v, zero2, float16, 1 rank]": "unsupported",
        "clipping/global-norm[earlier-v, zero2, float32, 1 rank]": "pass",
    }


def test_a_name_may_have_any_length(tmp_path):
    (tmp_path / "long_names.py").write_text(
        "from gradoracle import Variant\n"
        "class Adapter:\n"
        "    name = 'b' * 1000\n"
        "    variants = [Variant(name='v' * 1000, operation='clip_by_value', run=print)]\n"
    )
    loaded = load(f"{tmp_path / 'long_names.py'}:Adapter")
    assert (loaded.name, loaded.variants[0].name) == ("b" * 1000, "v" * 1000)
