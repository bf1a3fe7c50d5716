"""Checks, the conformance matrix and the release sweep. docs/ci.md describes each session.

torch is installed once, in the environment of the session `base`. Each set of backend releases
is a thin environment on top of it, and is kept for as long as its requirements stay the same.
With `--no-venv`, the current interpreter stands for all but those that name another release.
"""

import argparse
import hashlib
import json
import os
import runpy
import sys
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nox
from nox.command import CommandFailed

if TYPE_CHECKING:
    from gradoracle.backends.recipe import Recipe

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "typecheck", "tests", "smoke"]

DEVICES = ("cpu", "cuda")
DTYPES = ("float64", "float32", "bfloat16", "float16")
AUTOCAST = ("autocast-bfloat16", "autocast-float16")
ENDS = ("lowest", "newest")
CONSTRAINED = ("-c", "constraints.txt")
REQUIREMENTS = ("constraints.txt", "pyproject.toml")
REPORTS = Path("gradoracle-report")
# A file's tests share their fixtures and cached cases, so each file stays on one worker.
_IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")
FAILED, COULD_NOT_CHECK = 1, 3

_read_recipes = runpy.run_path(str(Path(__file__).parent / "backends/recipe.py"))["read_recipes"]
RECIPES: "dict[str, Recipe]" = _read_recipes()
PUBLISHED = {name: recipe for name, recipe in RECIPES.items() if not recipe.repository}
RELEASES = [(name, version) for name, recipe in PUBLISHED.items() for version in recipe.earlier]


@dataclass
class Base:
    """What the session `base` leaves for those that require it."""

    python: str = sys.executable
    managed: bool = False
    below: dict[str, str] = field(default_factory=dict)
    """For each layer's interpreter, the one that it stands on."""


BASE = Base()


on_base = nox.session(python=False, requires=["base"])


@nox.session(venv_backend="venv", reuse_venv=True)
def base(session: nox.Session) -> None:
    """Install torch, gradoracle and the development tools, once for all sessions."""
    if session.venv_backend == "none":
        return
    BASE.python, BASE.managed = str(Path(session.bin, "python")), True
    _install_once(session, Path(session.bin).parent, [(*CONSTRAINED, "-e", ".[dev]")])


@on_base
def lint(session: nox.Session) -> None:
    """Formatting, lint rules and the import contracts."""
    _module(session, BASE.python, "ruff", "format", "--check")
    _module(session, BASE.python, "ruff", "check")
    session.run(str(Path(BASE.python).with_name("lint-imports")), external=True)


@on_base
def typecheck(session: nox.Session) -> None:
    """mypy, strictly."""
    _module(session, BASE.python, "mypy", *session.posargs)


@on_base
def tests(session: nox.Session) -> None:
    """gradoracle's own tests."""
    _module(session, _pinned(session), "pytest", *(session.posargs or _IN_PARALLEL))


@on_base
def browser(session: nox.Session) -> None:
    """The HTML report in headless Chromium, which must be on PATH or named by $CHROMIUM."""
    steps = [(*CONSTRAINED, "playwright")]
    python = _layer(session, "browser", steps) if BASE.managed else BASE.python
    _module(session, python, "pytest", "-m", "browser", "tests/reports", *session.posargs)


@on_base
def optax(session: nox.Session) -> None:
    """The example adapter that uses no torch."""
    python = _layer(session, "optax", [(*CONSTRAINED, "optax")]) if BASE.managed else BASE.python
    adapter = "examples/optax/optax_adapter.py:Optax"
    selection = ("--backend", adapter, "--known", "examples/optax/known.toml")
    _run(session, python, REPORTS / "optax", *selection, *session.posargs)


@on_base
def smoke(session: nox.Session) -> None:
    """A sample of `quick` from all backends, which keeps the default run short."""
    _run(session, _every_backend(session), REPORTS / "smoke", "--shard", "1/16", *session.posargs)


@on_base
def quick(session: nox.Session) -> None:
    """The quick profile on every backend. Extra arguments go to `gradoracle run`."""
    _run(session, _every_backend(session), REPORTS / "quick", *session.posargs)


@on_base
@nox.parametrize(
    ("device", "dtype", "backend"),
    [
        nox.param(
            device,
            dtype,
            backend,
            id=f"{device}-{dtype}-{backend}",
            tags=["matrix", device, *dtype.split("-"), backend],
        )
        for device, dtype, backend in product(DEVICES, (*DTYPES, *AUTOCAST), PUBLISHED)
        if dtype in DTYPES or PUBLISHED[backend].autocast
    ],
)
def conformance(session: nox.Session, device: str, dtype: str, backend: str) -> None:
    """One backend, at one precision, on one kind of device."""
    out = REPORTS / f"{device}-{dtype}-{backend}"
    precision = ["--dtype", dtype.removeprefix("autocast-")]
    precision += ["--match", "autocast"] if dtype in AUTOCAST else []
    selection = ("--backend", backend, *precision, "--device", device, *session.posargs)
    try:
        _run(session, _every_backend(session), out, *selection)
    except CommandFailed:
        if {result["status"] for result in _read(out)} == {"unsupported"}:
            session.skip(f"{backend} does not support {dtype} on {device}")
        raise


@on_base
@nox.parametrize(
    "device", [nox.param(each, id=each, tags=["matrix", "real-size", each]) for each in DEVICES]
)
def real_size(session: nox.Session, device: str) -> None:
    """The cells that need large tensors, on one kind of device."""
    selection = ("--match", "real-size", "--profile", "standard", "--device", device)
    _run(session, _pinned(session), REPORTS / f"{device}-real-size", *selection, *session.posargs)


@on_base
@nox.parametrize(
    ("backend", "version"),
    [nox.param(*each, id="-".join(each), tags=["releases"]) for each in RELEASES],
)
def earlier(session: nox.Session, backend: str, version: str) -> None:
    """An earlier release of a backend. These have faults that were since fixed, so they fail."""
    _check_source(session, backend, version, session.posargs)


@on_base
@nox.parametrize(
    ("backend", "end"),
    [nox.param(*each, id="-".join(each), tags=["ranges"]) for each in product(PUBLISHED, ENDS)],
)
def backend_range(session: nox.Session, backend: str, end: str) -> None:
    """The quick profile on the lowest or the newest release that a backend's recipe admits."""
    recipe = PUBLISHED[backend]
    if end == "newest":
        python = _newest(session, backend, recipe.steps(recipe.distribution))
        _run(session, python, REPORTS / f"{backend}-newest", "--backend", backend, *session.posargs)
        return
    # It may have faults that were since fixed, but the adapters must work on it.
    name, python = _with_source(session, backend, recipe.oldest)
    results = _results(session, python, REPORTS / name, "--backend", backend, *session.posargs)
    statuses = {result["status"] for result in results}
    if "error" in statuses or not statuses & {"pass", "known", "fail"}:
        session.error(f"the adapters do not work on {name}")


@on_base
@nox.parametrize("end", [nox.param(end, id=end, tags=["ranges"]) for end in ENDS])
def dependency_range(session: nox.Session, end: str) -> None:
    """The tests, on the lowest or the newest release of each dependency but torch."""
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    ranges = [line for line in project["dependencies"] if not line.startswith("torch>")]
    if end == "newest":
        python = _newest(session, "dependencies", [ranges])
    else:
        floors = [line.replace(">=", "==") for line in ranges]
        python = _layer(session, "dependencies-lowest", [floors])
    _module(session, python, "gradoracle", "run", "--help", silent=True)
    _module(session, python, "pytest", *(session.posargs or _IN_PARALLEL))


@on_base
def against(session: nox.Session) -> None:
    """Any release, wheel or checkout: nox -s against -- BACKEND SOURCE [arguments of run]."""
    if len(session.posargs) < 2:
        session.error("usage: nox -s against -- BACKEND VERSION|WHEEL|FOLDER [arguments of run]")
    backend, source, *arguments = session.posargs
    _check_source(session, backend, source, arguments)


@on_base
def bench(session: nox.Session) -> None:
    """Speed and memory."""
    _module(session, _pinned(session), "benchmarks.speed", *session.posargs)


@on_base
def disruptions(session: nox.Session) -> None:
    """What comes of crashes, hangs and signals at random moments."""
    _module(session, BASE.python, "benchmarks.disruptions", *session.posargs)


@on_base
def power(session: nox.Session) -> None:
    """How many planted faults the quick profile catches."""
    _module(session, BASE.python, "benchmarks.power", *session.posargs)


@on_base
def false_alarms(session: nox.Session) -> None:
    """Whether correct implementations ever fail."""
    _module(session, BASE.python, "benchmarks.false_alarms", *session.posargs)


@on_base
def audit(session: nox.Session) -> None:
    """How `gradoracle audit` scores on faulty training scripts and their correct twins."""
    steps = [(*CONSTRAINED, "accelerate", "deepspeed", "lightning", "peft", "transformers", "trl")]
    python = _layer(session, "audit", steps) if BASE.managed else BASE.python
    _module(session, python, "benchmarks.audit", *session.posargs)


@on_base
def audit_cost(session: nox.Session) -> None:
    """The time and memory that an audit takes."""
    _module(session, _pinned(session), "benchmarks.audit.cost")


@on_base
def audit_peer(session: nox.Session) -> None:
    """How TrainCheck scores on a sample of the audit's scripts."""
    python = _layer(session, "traincheck", [(*CONSTRAINED, "traincheck==0.2.0")])
    _module(session, python, "benchmarks.audit.peer", *session.posargs)


@on_base
def history(session: nox.Session) -> None:
    """Whether the faults of earlier releases are found, and are gone today."""
    python = _pinned(session)
    code = "from benchmarks.history import PAST_FAULTS; print(*{f.release for f in PAST_FAULTS})"
    names = sorted(_output(session, python, code).split())
    pythons = [f"{name}={_with_source(session, *name.rsplit('-', 1))[1]}" for name in names]
    _module(session, python, "benchmarks.history", *pythons, *session.posargs)


@on_base
def faults(session: nox.Session) -> None:
    """Whether each script in examples/faults still shows its fault."""
    _module(session, _pinned(session), "benchmarks.fault_scripts", *session.posargs)


@on_base
def second_faults(session: nox.Session) -> None:
    """How many second faults are caught under the built-in known deviations."""
    _module(session, _every_backend(session), "benchmarks.second_faults", *session.posargs)


@on_base
def release(session: nox.Session) -> None:
    """Sweep all that this machine can run, merge the reports, and gate them.

    Extra arguments go to each `gradoracle run`. With `--baseline REPORT` the gate decides;
    without it, the merged report must conform.
    """
    parser = argparse.ArgumentParser("nox -s release --", allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=REPORTS / "release")
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--device", action="append")
    options, arguments = parser.parse_known_args(session.posargs)
    if options.baseline:
        if options.baseline.resolve().is_relative_to(options.out.resolve()):
            session.error(f"this would write over the baseline; move it out of {options.out}")
        arguments += ["--baseline", str(options.baseline)]
    if not options.device:
        arguments.append("--optional")
    python, parts = _every_backend(session), []
    for device in options.device or _devices(session, python):
        parts.append(options.out / "parts" / device)
        selection = ("--profile", "release", "--device", device, *arguments)
        _results(session, python, parts[-1], *selection)
    merge = ("gradoracle", "report", *parts, "--out", options.out)
    # A failure that the baseline has too is the gate's to judge.
    _module(session, python, *merge, success_codes=[0, FAILED] if options.baseline else [0])
    if options.baseline:
        _module(session, python, "gradoracle", "gate", options.baseline, options.out)
    else:
        session.log("no --baseline was given, so the merged report's own verdict was the gate")


def _check_source(session: nox.Session, backend: str, source: str, extra: Sequence[str]) -> None:
    name, python = _with_source(session, backend, source)
    _run(session, python, REPORTS / name, "--backend", backend, *extra)


def _with_source(session: nox.Session, backend: str, source: str) -> tuple[str, str]:
    """A name for a release, wheel or checkout, and an interpreter that has it."""
    path = Path(session.invoked_from, source)
    local = path.exists()
    if not local and (backend not in PUBLISHED or not source[:1].isdigit()):
        session.error(f"{source} is no wheel or folder, nor a release of {', '.join(PUBLISHED)}")
    recipe = RECIPES.get(backend)
    target = f"{recipe.distribution}=={source}" if recipe and not local else str(path.resolve())
    # Not constrained, since it may need other versions. pip keeps the base's torch if it can.
    steps = recipe.steps(target, *recipe.earlier.get(source, ())) if recipe else [(target,)]
    name = f"{backend}-{_digest([target])[:8] if local else source}"
    python = _layer(session, name, steps)
    if local:
        # Its content may have changed under the same name and version.
        _pip(session, python, "--no-deps", "--force-reinstall", target)
    return name, python


def _newest(session: nox.Session, name: str, steps: Sequence[Sequence[str]]) -> str:
    """An interpreter with today's newest releases, which a kept environment may lack."""
    python = _layer(session, f"{name}-newest", [])
    for step in steps:
        _pip(session, python, "--upgrade", *step)
    return python


def _pinned(session: nox.Session) -> str:
    """The interpreter that has each published backend at its pinned release, but those apart."""
    if not BASE.managed:
        return BASE.python
    return _layer(session, "pinned", _pinned_steps(r for r in PUBLISHED.values() if not r.apart))


def _pinned_steps(recipes: "Iterable[Recipe]") -> list[tuple[str, ...]]:
    steps = [s for r in recipes for s in r.steps(f"{r.distribution}=={r.pinned}")]
    alone = [name for step in steps if step[0] == "--no-deps" for name in step[1:]]
    together = [name for step in steps if step[0] != "--no-deps" for name in step]
    return [(*CONSTRAINED, *together)] * bool(together) + [("--no-deps", *alone)] * bool(alone)


def _every_backend(session: nox.Session) -> str:
    """That of `_pinned`, and the backends that are kept apart. Only runs of cells use it."""
    below = _pinned(session)
    steps = _pinned_steps(recipe for recipe in PUBLISHED.values() if recipe.apart)
    return _layer(session, "apart", steps, below) if BASE.managed else below


def _layer(
    session: nox.Session, name: str, steps: Sequence[Sequence[str]], below: str | None = None
) -> str:
    """The interpreter of an environment that sees another's packages, by default the base's."""
    folder = Path(session.cache_dir, "layers", f"{name}-{_digest([BASE.python])[:6]}").resolve()
    python = str(folder / "bin" / "python")
    if not _is_current(folder, steps):
        _module(session, BASE.python, "venv", "--clear", "--without-pip", folder)
        code = "import sysconfig; print(sysconfig.get_path('purelib'))"
        ours, theirs = (_output(session, each, code) for each in (python, below or BASE.python))
        Path(ours, "base.pth").write_text(f"import site; site.addsitedir({theirs!r})\n")
        _install_once(session, folder, steps)
    BASE.below[python] = below or BASE.python
    return python


def _install_once(session: nox.Session, folder: Path, steps: Sequence[Sequence[str]]) -> None:
    if not _is_current(folder, steps):
        for step in steps:
            _pip(session, str(folder / "bin" / "python"), *step)
        (folder / "installed").write_text(_stamp(steps))


def _is_current(folder: Path, steps: Sequence[Sequence[str]]) -> bool:
    stamp = folder / "installed"
    return stamp.exists() and stamp.read_text() == _stamp(steps)


def _stamp(steps: Sequence[Sequence[str]]) -> str:
    files = (Path(name).read_text(encoding="utf-8") for name in REQUIREMENTS)
    return _digest([repr(steps), sys.version, *files])


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _pip(session: nox.Session, python: str, *arguments: str) -> None:
    # Most of these packages' modules are never imported, so compiling them all is a waste.
    _module(session, python, "pip", "install", "--no-compile", *arguments, silent=True)


def _devices(session: nox.Session, python: str) -> list[str]:
    """The usual ones, and a vendor's if torch finds it."""
    code = "import torch; print(getattr(torch.accelerator.current_accelerator(), 'type', 'cpu'))"
    return list(dict.fromkeys([*DEVICES, _output(session, python, code)]))


def _run(session: nox.Session, python: str, out: Path, *arguments: str) -> None:
    _module(session, python, "gradoracle", "run", "--out", out, *arguments)


def _results(session: nox.Session, python: str, out: Path, *arguments: str) -> list[dict[str, Any]]:
    """The results of a run, whatever its verdict, which a later command gives."""
    earlier = _read(out)
    command = ("gradoracle", "run", *arguments, "--out", str(out))
    verdicts = [0, FAILED, COULD_NOT_CHECK]
    _module(session, python, *command, success_codes=verdicts, env={"GITHUB_STEP_SUMMARY": None})
    # A run sets an earlier report aside, unless Python fails before gradoracle starts.
    if earlier and _read(out) == earlier:
        session.error(f"gradoracle did not start, and {out} holds an earlier report")
    return _read(out)


def _read(out: Path) -> list[dict[str, Any]]:
    report = out / "report.json"
    return list(json.loads(report.read_bytes())["results"]) if report.exists() else []


def _output(session: nox.Session, python: str, code: str) -> str:
    text = session.run(python, "-c", code, external=True, silent=True, log=False, stderr=None)
    return str(text).strip().splitlines()[-1]


def _module(session: nox.Session, python: str, *arguments: str | Path, **options: Any) -> None:
    # As if activated: DeepSpeed looks for ninja on PATH when it builds a kernel.
    folders = [
        str(Path(each).parent) for each in (python, BASE.below.get(python, python), BASE.python)
    ]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    # Nothing was compiled on install, so without a cache each process would compile torch anew.
    env = {"PATH": path, "PYTHONDONTWRITEBYTECODE": None, **options.pop("env", {})}
    session.run(python, "-m", *map(str, arguments), env=env, external=True, **options)
