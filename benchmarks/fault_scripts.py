"""Run the scripts in examples/faults, and check that each still shows its fault."""

import argparse
import ast
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from gradoracle.backends.library import library
from gradoracle.verdict.deviations import Deviation, read_deviations

ROOT = Path(__file__).resolve().parents[1]
_TIMEOUT_SECONDS = 300
_ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_ENVIRONMENT["HF_HUB_OFFLINE"] = "1"
if sys.platform == "linux":
    _ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo"


@dataclass(frozen=True)
class Script:
    """Its docstring starts `id: ...`, and quotes a torchrun command if it needs one."""

    path: Path
    tree: ast.Module

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def docstring(self) -> str:
        return ast.get_docstring(self.tree) or ""

    @property
    def deviation(self) -> str:
        return self.docstring.partition(":")[0]

    @property
    def imports(self) -> set[str]:
        modules = []
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules.append(node.module or "")
        return {module.partition(".")[0] for module in modules}

    @property
    def command(self) -> list[str]:
        torchrun = re.search(r"`torchrun ([^`]+)`", self.docstring)
        launcher = ["-m", "torch.distributed.run", *torchrun[1].split()] if torchrun else []
        return [sys.executable, *launcher, str(self.path)]

    def failed_its_assertion(self, stderr: str) -> bool:
        """An AssertionError from within the library does not count."""
        frame = f'File "{self.path}", line {self.tree.body[-1].lineno}, in <module>\n'
        source_and_error = r'(?:(?!.*File ").*\n){1,2}(?:\[rank\d+\]: )?AssertionError'
        return re.search(re.escape(frame) + source_and_error, stderr) is not None


def read_script(path: Path) -> Script:
    return Script(path, ast.parse(path.read_text(encoding="utf-8")))


def all_scripts() -> list[Script]:
    return [read_script(path) for path in sorted(ROOT.glob("examples/faults/*/*.py"))]


def built_in_deviations() -> list[Deviation]:
    return read_deviations([], sorted(ROOT.glob("backends/*/known/*.toml")))


def _fixed_as_installed() -> set[str]:
    """The ids of the faults that only earlier releases have."""
    firsts = {each.entry.id: each.entry for each in reversed(built_in_deviations())}
    return {
        n for n, entry in firsts.items() if entry.is_fixed_in(library(entry.backend).version or "")
    }


def run(script: Script) -> tuple[bool, str]:
    """Whether the fault showed, and the values or else what happened."""
    with (
        tempfile.TemporaryDirectory(prefix="gradoracle-") as scratch,
        subprocess.Popen(
            script.command,
            cwd=scratch,
            env=os.environ | _ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            stdout, stderr = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            # Not kill: torchrun has to stop its ranks.
            process.terminate()
            return False, f"no end after {_TIMEOUT_SECONDS} s"
    if process.returncode == 0:
        return False, "its assertion holds, so the fault may be fixed"
    if not script.failed_its_assertion(stderr):
        return False, f"exit status {process.returncode}\n{stderr}"
    values = re.search(r"expected .*?(?=expected |\Z)", stdout, re.DOTALL)
    return True, " ".join(values[0].split()) if values else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", type=Path, help="default: all of them")
    paths = parser.parse_args().scripts
    shown = changed = absent = 0
    fixed = _fixed_as_installed()
    for script in [read_script(path.resolve()) for path in paths] or all_scripts():
        if missing := sorted(name for name in script.imports if find_spec(name) is None):
            absent += 1
            print(f"not run  {script.name}: needs {', '.join(missing)}", flush=True)
            continue
        if script.deviation in fixed:
            absent += 1
            print(f"not run  {script.name}: needs an earlier release", flush=True)
            continue
        showed, detail = run(script)
        shown, changed = shown + showed, changed + (not showed)
        print(f"{'shown  ' if showed else 'CHANGED'}  {script.name}: {detail}", flush=True)
    print(f"{shown} shown, {changed} changed, {absent} not run")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
