"""The contents of `report.json`."""

import os
import platform
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from gradoracle.cases import Scalar
from gradoracle.cases.files import read_json, write_text
from gradoracle.errors import BadInput, ExitStatus
from gradoracle.names import MOST_SHARDS
from gradoracle.reports.audit_model import Audit

Status = Literal["pass", "fail", "known", "unsupported", "not-run", "error"]
Level = Literal["core", "range"]

UNBOUNDED = sys.float_info.max
"""Stands for an infinite ratio, which JSON cannot hold."""

Ratio = Annotated[float, Field(ge=0), AfterValidator(lambda ratio: min(ratio, UNBOUNDED))]
Count = Annotated[int, Field(ge=0, le=2**53)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class ErrorMap(BaseModel, frozen=True):
    """Where in a tensor the error lies."""

    shape: tuple[Count, ...]
    wrong: Count
    """How many elements exceed their allowance."""
    ratios: tuple[tuple[Ratio, ...], ...]
    """The tensor as a matrix, last axis across. Each entry is the worst ratio of a block."""


class WrongQuantity(BaseModel, frozen=True):
    """The first wrong output of one quantity."""

    output: str
    requirement: str
    sentence: str | None = None
    """What the requirement says."""
    serious: bool = False
    """It is the operation's result, and not only a reading taken along the way."""
    rank: int = 0
    message: str
    ratio: Ratio | None = None
    looks_like: str | None = None


class Finding(BaseModel, frozen=True):
    """One distinct way in which a cell fails, shown on its smallest case."""

    requirement: str
    signature: str
    known: bool
    counterexample: str
    """A path relative to the report's folder."""
    signatures: tuple[str, ...] = ()
    """All that fit the case shown. Which comes first varies from case to case."""
    spoiled: dict[str, str] = {}
    """Signatures that between them fit all that is wrong in its cases, and their requirements."""
    shared_traits: tuple[str, ...] | None = None
    """Those that all its cases have."""
    wrong: tuple[WrongQuantity, ...] = ()
    """Each wrong quantity of the case shown, the most serious first."""
    deviation: str | None = None
    cases: Count = 1
    case: str = ""
    traits: tuple[str, ...] = ()
    shrunk: bool = False
    repeats: bool = True
    """False if the wrong result did not come again on fresh ranks."""
    output: str = ""
    rank: int = 0
    message: str = ""
    ratio: Ratio | None = None
    looks_like: str | None = None
    passes_with: str | None = None
    """The conventions or evaluation orders under which its cases would pass."""
    traceback: str | None = None
    error_map: ErrorMap | None = None
    replay: tuple[str, ...] = ()
    """The arguments with which gradoracle shows it again, where `replay` cannot."""
    details: tuple[tuple[str, str], ...] = ()
    """An audit's labelled lines. Its findings have no counterexample."""


class Result(BaseModel, frozen=True):
    """One cell. For a backend that could not be loaded, one family, with the rest null."""

    id: str
    family: str
    backend: str
    variant: str | None = None
    dtype: str | None = None
    world_size: int | None = None
    zero_stage: int | None = None
    device: str
    transport: str | None = None
    """What carried the collectives of several ranks, and any that were rebuilt or blocked."""
    share_device: bool = False
    level: Level = "core"
    status: Status
    reason: str | None = None
    cases: Count = 0
    weak_cases: Count = 0
    excused_cases: Count = 0
    passed_cases: Count = 0
    """Those that passed and were not weak."""
    refused_cases: dict[str, Count] = {}
    """Cases that the library refused, by its reason. They are not among `cases`."""
    seconds: Seconds = 0.0
    worst_ratio: Ratio | None = None
    """The largest error ÷ allowance, leaving out excused cases."""
    findings: tuple[Finding, ...] = ()
    requirements: tuple[str, ...] = ()
    backend_version: str | None = None
    adapter: str | None = None
    """What `--backend` needs in order to load an adapter that is not built in."""
    traits_reached: dict[str, int] = {}
    traits_passed: dict[str, int] = {}
    traits_refused: tuple[str, ...] = ()
    """Those that only refused cases had."""
    traits_not_reached: tuple[str, ...] = ()
    traits_not_applied: tuple[str, ...] = ()
    """Layouts that cases asked for, and that the adapter did not give to its tensors."""
    conventions: dict[str, Scalar] = {}
    formats: dict[str, str] = {}
    """As declared, even where the specification allows nothing so weak."""
    orders: dict[str, str] | None = None
    """The declared evaluation orders, each in words. None in a report of release 0.1."""
    unjudged_outputs: dict[str, Count] = {}
    """For each quantity, how many outputs had no allowance and were left out of a verdict."""
    gaps: dict[str, str] = {}
    """Choices that were not generated and quantities that were not observed, with the reason."""
    notes: tuple[str, ...] = ()
    stale_deviations: tuple[str, ...] = ()
    absent_deviations: tuple[str, ...] = ()
    """Built-in entries for other versions, whose counterexample does not fail on this one."""
    expired_deviations: dict[str, str] = {}
    """A user's entries that would cover this cell but for their versions, which are given."""
    deviations_in_force: tuple[str, ...] = ()
    """Entries that cover this cell, whether or not a case met them."""
    replayed: dict[str, bool] = {}
    """The baseline's counterexamples that were run again, by file name, and whether each passed."""
    code_digest: str | None = None
    """Equal where the same code ran: the libraries, the adapter and gradoracle."""
    runs: tuple[Count, ...] = ()
    """Positions in the report's `runs`; empty means all."""

    @classmethod
    def for_family(cls, family: str, backend: str, device: str, status: Status, why: str) -> Self:
        name = f"{family}/*[{backend}{'' if device == 'cpu' else ', ' + device}]"
        return cls(
            id=name, family=family, backend=backend, device=device, status=status, reason=why
        )

    @property
    def test(self) -> str:
        """The property, as `family/name`."""
        return self.id.partition("[")[0]

    @property
    def refused(self) -> int:
        return sum(self.refused_cases.values())

    @property
    def failures(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if not finding.known)

    def stands_for(self, cell: "Result") -> bool:
        """Whether this is the one result of a backend that did not load, in place of `cell`."""
        place = (cell.backend, cell.family, cell.device)
        return self.variant is None and (self.backend, self.family, self.device) == place

    @property
    def checked(self) -> bool:
        return self.status in ("pass", "fail", "known")

    def fails_run(self, strict_range: bool) -> bool:
        return self.status == "fail" and (self.level == "core" or strict_range)


class KnownDeviation(BaseModel, frozen=True):
    """The words of an entry that a result refers to."""

    summary: str
    cause: str
    workaround: str
    upstream: str | None = None
    aliases: tuple[str, ...] = ()
    library: str | None = None
    """The one that is at fault."""
    blind_spots: tuple[str, ...] = ()
    """Signatures that it excuses without predicting the result."""


class Shard(BaseModel, frozen=True):
    """The part of a plan that one run took."""

    index: int = Field(ge=1)
    count: int = Field(ge=1, le=MOST_SHARDS)
    plan: str
    """Equal for runs that split the same cells in the same way."""


class Run(BaseModel, frozen=True):
    seed: int
    profile: str
    versions: dict[str, str]
    hardware: dict[str, Scalar]
    examples: int | None = None
    strict_range: bool = False
    started: str = ""
    seconds: Seconds = 0.0
    cells_left: Count | None = None
    """How many cells have no result yet; None before the cells are known."""
    shard: Shard | None = None
    remarks: tuple[tuple[str, str], ...] = ()
    """What `check-config` says about the file, each with its label."""

    @classmethod
    def begin(
        cls,
        *,
        device: str = "cpu",
        packages: Iterable[str] = ("torch", "hypothesis"),
        versions: Mapping[str, str] = {},
        **fields: Any,
    ) -> Self:
        """A run that starts now, on this machine. The versions of `packages` are looked up."""
        tools = {name: metadata.version(name) for name in ("gradoracle", *packages, "numpy")}
        machine = {"system": platform.system(), "machine": platform.machine()}
        return cls(
            versions={**tools, "python": platform.python_version(), **versions},
            hardware={**machine, "cores": os.cpu_count(), "device": device},
            started=datetime.now(UTC).isoformat(timespec="milliseconds"),
            **fields,
        )


class Report(BaseModel, frozen=True):
    schema_version: int = Field(default=1, alias="schema")
    complete: bool
    runs: tuple[Run, ...]
    results: tuple[Result, ...]
    deviations: dict[str, KnownDeviation] = {}
    audit: Audit | None = None
    missing_shards: tuple[str, ...] = ()
    """In a merged report, the parts of a split run that were not given, such as `2/4`."""

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        for name, uses in Counter(result.id for result in self.results).items():
            if uses > 1:
                raise ValueError(f"{uses} results have the id {name}")
        for result in self.results:
            if any(position >= len(self.runs) for position in result.runs):
                raise ValueError(f"{result.id} refers to a run that is not there")
        return self

    @classmethod
    def of(
        cls,
        run: Run,
        results: Iterable[Result],
        entries: Iterable[Any] = (),
        cells_left: int | None = 0,
    ) -> Self:
        """A run's report as of now. It keeps the words of the entries that its results name."""
        results = sorted(results, key=lambda result: result.id)
        named = {finding.deviation for result in results for finding in result.findings}
        named |= {name for result in results for name in result.stale_deviations}
        seconds = (datetime.now(UTC) - datetime.fromisoformat(run.started)).total_seconds()
        versions = {r.backend: r.backend_version for r in results if r.backend_version}
        end = {"seconds": round(seconds, 1), "cells_left": cells_left}
        return cls(
            complete=cells_left == 0,
            runs=(run.model_copy(update=end | {"versions": run.versions | versions}),),
            results=tuple(results),
            deviations={
                entry.id: KnownDeviation.model_validate(entry, from_attributes=True)
                for entry in entries
                if entry.id in named
            },
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        report = read_json(path, cls, "report")
        for name in (f.counterexample for result in report.results for f in result.findings):
            # Read as on Windows, where both kinds of slash separate.
            stored = PureWindowsPath(name)
            if stored.anchor or ".." in stored.parts or "\0" in name:
                raise BadInput(f"{path}: the counterexample {name!r} is not inside its folder")
        return report

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(by_alias=True, indent=1) + "\n")

    def runs_of(self, result: Result) -> tuple[Run, ...]:
        return tuple(self.runs[position] for position in result.runs) or self.runs

    @property
    def versions(self) -> dict[str, str]:
        """Of all the runs. Where they differ, each is named."""
        found: dict[str, dict[str, None]] = {}
        for run in self.runs:
            for name, version in run.versions.items():
                found.setdefault(name, {})[version] = None
        return {name: " and ".join(versions) for name, versions in found.items()}

    @property
    def strict_range(self) -> bool:
        return any(run.strict_range for run in self.runs)

    @property
    def exit_status(self) -> ExitStatus:
        if any(result.fails_run(self.strict_range) for result in self.results):
            return ExitStatus.FAILED
        # What an audit could not judge is part of the very run that it was asked about.
        gaps = (r.status == "unsupported" and r.family == "audit" for r in self.results)
        broke = any(result.status == "error" for result in self.results) or any(gaps)
        if broke or not self.complete or not any(result.checked for result in self.results):
            return ExitStatus.COULD_NOT_CHECK
        return ExitStatus.CONFORMS
