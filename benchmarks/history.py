"""Find faults of earlier releases by generation, and replay each on the current release.

Exits 1 if one is not found, or if its signature is still there; else 3 if one was not checked.
"""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tables import print_table
from gradoracle.engine.replay import replay
from gradoracle.errors import CouldNotCheck, ExitStatus
from gradoracle.names import DEFAULT_TIMEOUT
from gradoracle.reports.model import Finding, Report


@dataclass(frozen=True)
class PastFault:
    release: str
    summary: str
    cell: str
    """One cell of the quick profile. Its cases are those that a whole run gives it."""
    signature: str
    traits: tuple[str, ...] = ()
    """What the shrunk case must have, so that another fault is not taken for this one."""
    looks_like: str | None = None
    """Words of its diagnosis, where another fault can spoil an earlier output of the same case."""

    @property
    def backend(self) -> str:
        return self.release.partition("-")[0]

    def is_shown_by(self, finding: Finding) -> bool:
        diagnoses = "; ".join(each.looks_like or "" for each in finding.wrong)
        is_named = self.looks_like is not None and self.looks_like in diagnoses
        is_shown = is_named or self.signature in _signatures(finding)
        return is_shown and set(self.traits) <= set(finding.traits)


PAST_FAULTS = (
    PastFault(
        "deepspeed-0.17.1",
        "`TiledMLP` misplaces the input gradient of a batch",
        "tiling/mlp[deepspeed-tiled-mlp, float32, 1 rank]",
        "input_grad: wrong values",
        ("several-examples",),
    ),
    PastFault(
        "deepspeed-0.17.1",
        "`sequence_tiled_compute` does not divide a mean's gradient",
        "tiling/loss[deepspeed-sequence-tiled-compute, float32, 1 rank]",
        "input_grad: times tile count",
        ("mean",),
    ),
    PastFault(
        "deepspeed-0.17.1",
        "ZeRO-2 with offload loses backward passes",
        "accumulation/window[deepspeed-engine, zero2, float32, 1 rank]",
        "weight: wrong values",
        ("accumulation", "offload=true"),
    ),
    PastFault(
        "deepspeed-0.18.2",
        "ZeRO-2 keeps only the last microbatch",
        "accumulation/window[deepspeed-engine, zero2, float32, 1 rank]",
        "weight: first microbatch dropped",
        ("accumulation",),
    ),
    PastFault(
        "deepspeed-0.18.2",
        "ZeRO applies a step whose gradient is infinite",
        "clipping/step[deepspeed-engine, zero1, float32, 1 rank]",
        "weight: not finite",
        ("non-finite",),
    ),
    PastFault(
        "deepspeed-0.18.2",
        "Stage 0 reports a bfloat16 norm times 65,536",
        "clipping/step[deepspeed-engine, zero0, bfloat16, 1 rank]",
        "norm: factor",
    ),
    PastFault(
        "deepspeed-0.18.9",
        "`clip_grad_norm_` squares the norms for any p",
        "clipping/global-norm[deepspeed-utils, float32, 1 rank]",
        "norm: squares for powers",
    ),
    PastFault(
        "deepspeed-0.18.9",
        "A float32 accumulator's last microbatch is not reduced",
        "accumulation/window[deepspeed-engine, zero1, bfloat16, 2 ranks]",
        "weight: last microbatch unreduced",
        ("float32-accumulation",),
        "its own gradient of the window's last microbatch",
    ),
    PastFault(
        "transformers-4.45.2",
        "Trainer takes a mean of microbatch means",
        "accumulation/token-mean[transformers-trainer, float32, 1 rank]",
        "gradient: mean of means",
        ("unequal-token-counts",),
    ),
    PastFault(
        "transformers-4.45.2",
        "Trainer drops an epoch's short last window",
        "accumulation/token-mean[transformers-trainer, float32, 1 rank]",
        "samples: bad witness",
        ("short-last-window",),
    ),
    PastFault(
        "transformers-4.53.3",
        "Trainer divides a short last window of own means by K",
        "accumulation/model[transformers-trainer, float32, 1 rank]",
        "gradient: short window over K",
        ("short-last-window",),
    ),
    PastFault(
        "trl-0.13.0",
        "The preference trainers add up their microbatches' means",
        "accumulation/preference[trl-preferences, float32, 1 rank]",
        "gradient: sum of means",
        ("accumulation",),
    ),
    PastFault(
        "opacus-1.5.2",
        "Ghost clipping counts the last physical batch twice",
        "clipping/private-step[opacus-engine-ghost, float32, 1 rank]",
        "grad: last physical batch twice",
        ("physical-batches",),
    ),
    PastFault(
        "opacus-1.5.4",
        "Ghost clipping counts ignored labels in a mean",
        "clipping/private-step[opacus-engine-ghost, float32, 1 rank]",
        "grad: ignored labels counted",
        ("ignored-label",),
    ),
    PastFault(
        "bergson-0.5.0",
        "A document's gradient is divided by its batch's size",
        "projection/transformer[bergson-collector, float32, 1 rank]",
        "loss_gradient: mean over the batch",
        ("several-examples",),
    ),
    PastFault(
        "bergson-0.10.1",
        "A projection shrinks squared norms",
        "projection/matrices[bergson-collector, float32, 1 rank]",
        "scale: bad witness",
    ),
)


@dataclass(frozen=True)
class Answer:
    status: ExitStatus
    found_as: str
    case: str = ""
    today: str = ""


def answer(fault: PastFault, folder: Path, timeout: float) -> Answer:
    """From the report of the fault's cell. A search that broke has not missed the fault."""
    if not (folder / "report.json").exists():
        return Answer(ExitStatus.COULD_NOT_CHECK, f"NOT CHECKED: see {folder}.log")
    results = Report.read(folder / "report.json").results
    found = [f for each in results for f in each.findings if fault.is_shown_by(f)]
    if not found:
        if trouble := next((each.reason for each in results if each.reason), None):
            return Answer(ExitStatus.COULD_NOT_CHECK, f"NOT CHECKED: {trouble.splitlines()[0]}")
        return Answer(ExitStatus.FAILED, "NOT FOUND")
    # A release has other faults too, and one that is still there can have the same signature.
    answers = (_replayed(fault, each, folder, timeout) for each in found)
    return min(answers, key=lambda each: each.status)


def _replayed(fault: PastFault, found: Finding, folder: Path, timeout: float) -> Answer:
    shown = f"`{fault.signature}`", found.case
    try:
        now = replay(folder / found.counterexample, (), timeout)
    except CouldNotCheck as error:
        return Answer(ExitStatus.COULD_NOT_CHECK, *shown, f"NOT CHECKED: {error}")
    if any({fault.signature, found.signature} & _signatures(each) for each in now.findings):
        return Answer(ExitStatus.FAILED, *shown, "STILL THERE")
    others = "; ".join(finding.signature for finding in now.findings)
    return Answer(ExitStatus.CONFORMS, *shown, f"gone; `{others}`" if others else "passes")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="BACKEND-VERSION=PYTHON")
    parser.add_argument("--out", type=Path, default=Path("gradoracle-report/history"))
    parser.add_argument("--seed", default="0")
    parser.add_argument("--timeout", type=float, default=DEFAULT_TIMEOUT)
    options = parser.parse_args()
    pythons = dict(pair.split("=", 1) for pair in options.pythons)
    folders: dict[tuple[str, str], Path] = {}
    answers = dict.fromkeys(PAST_FAULTS, Answer(ExitStatus.COULD_NOT_CHECK, "not run"))
    for fault in (each for each in PAST_FAULTS if each.release in pythons):
        key = fault.release, fault.cell
        if key not in folders:
            folders[key] = options.out / f"{fault.release}-{len(folders)}"
            flags = "--seed", options.seed, "--timeout", str(options.timeout)
            _search(pythons[fault.release], fault, folders[key], *flags)
        answers[fault] = answer(fault, folders[key], options.timeout)
    rows = ([f.release, f.summary, a.found_as, a.case, a.today] for f, a in answers.items())
    print_table("Earlier releases", ["Release", "Fault", "Found as", "Case", "Today"], rows)
    statuses = {each.status for each in answers.values()}
    return ExitStatus.FAILED if ExitStatus.FAILED in statuses else max(statuses)


def _search(python: str, fault: PastFault, out: Path, *flags: str) -> None:
    (out / "report.json").unlink(missing_ok=True)
    out.parent.mkdir(parents=True, exist_ok=True)
    selection = ["--backend", fault.backend, "--match", fault.cell, "--no-known", *flags]
    command = [python, "-m", "gradoracle", "run", *selection, "-n", "1", "--out", str(out)]
    with Path(f"{out}.log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, check=False)


def _signatures(finding: Finding) -> set[str]:
    return {finding.signature, *finding.signatures, *finding.spoiled}


if __name__ == "__main__":
    sys.exit(main())
