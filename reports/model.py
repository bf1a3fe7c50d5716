"""The contents of `report.json`."""

import sys
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from gradoracle.cases import Scalar
from gradoracle.cases.files import read_json, write_text
from gradoracle.errors import ExitStatus

Status = Literal["pass", "fail", "known", "unsupported", "not-run", "error"]
Level = Literal["core", "range"]

UNBOUNDED = sys.float_info.max
"""Stands for an infinite ratio, which JSON cannot hold."""

Ratio = Annotated[float, AfterValidator(lambda ratio: min(ratio, UNBOUNDED))]


class Finding(BaseModel, frozen=True):
    """One distinct way in which a cell fails, shown on its smallest case."""

    requirement: str
    signature: str
    known: bool
    counterexample: str
    """A path relative to the report's folder."""
    deviation: str | None = None
    cases: int = 1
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
    traceback: str | None = None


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
    level: Level = "core"
    status: Status
    reason: str | None = None
    cases: int = 0
    weak_cases: int = 0
    excused_cases: int = 0
    passed_cases: int = 0
    """Those that passed and were not weak."""
    refused_cases: dict[str, int] = {}
    """Cases that the library refused, by its reason. They are not among `cases`."""
    seconds: float = 0.0
    worst_ratio: Ratio | None = None
    """The largest error ÷ allowance, leaving out excused cases."""
    findings: tuple[Finding, ...] = ()
    requirements: tuple[str, ...] = ()
    backend_version: str | None = None
    adapter: str | None = None
    """What `--backend` needs in order to load an adapter that is not built in."""
    traits_reached: dict[str, int] = {}
    traits_passed: dict[str, int] = {}
    traits_not_reached: tuple[str, ...] = ()
    conventions: dict[str, Scalar] = {}
    formats: dict[str, str] = {}
    gaps: dict[str, str] = {}
    """Choices that were not generated and quantities that were not observed, with the reason."""
    notes: tuple[str, ...] = ()
    stale_deviations: tuple[str, ...] = ()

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


class Run(BaseModel, frozen=True):
    seed: int
    profile: str
    versions: dict[str, str]
    hardware: dict[str, Scalar]
    examples: int | None = None
    strict_range: bool = False
    started: str = ""
    seconds: float = 0.0


class Report(BaseModel, frozen=True):
    schema_version: int = Field(default=1, alias="schema")
    complete: bool
    runs: tuple[Run, ...]
    results: tuple[Result, ...]
    deviations: dict[str, KnownDeviation] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_json(path, cls, "report")

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(by_alias=True, indent=1) + "\n")

    @property
    def strict_range(self) -> bool:
        return any(run.strict_range for run in self.runs)

    @property
    def exit_status(self) -> ExitStatus:
        if any(result.fails_run(self.strict_range) for result in self.results):
            return ExitStatus.FAILED
        broke = any(result.status == "error" for result in self.results)
        if broke or not self.complete or not any(result.checked for result in self.results):
            return ExitStatus.COULD_NOT_CHECK
        return ExitStatus.CONFORMS
