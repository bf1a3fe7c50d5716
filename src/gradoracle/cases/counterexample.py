"""A failing case on disk, with bit-exact values."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, field_serializer, field_validator

from gradoracle.cases.case import Case, counted
from gradoracle.cases.cell import Cell
from gradoracle.cases.files import explain, read_json, write_text
from gradoracle.cases.limits import require_runnable
from gradoracle.errors import BadInput


@contextmanager
def parts_fitting(path: Path) -> Iterator[None]:
    """Around work that cannot fail on a case as gradoracle draws it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, ArithmeticError, AssertionError) as error:
        raise BadInput(f"{path}: the parts of the case do not fit together: {error}") from error


class Counterexample(BaseModel, frozen=True, extra="forbid"):
    schema_version: int = Field(default=1, alias="schema")
    cell: Cell
    backend_version: str
    signature: str
    message: str | None = None
    """What went wrong when it was stored. A replay does not read it."""
    case: dict[str, Any]

    @field_validator("cell", mode="before")
    @classmethod
    def _from_flat_cell(cls, cell: Any) -> Any:
        if not isinstance(cell, dict):
            return cell
        cell = dict(cell)
        mesh = {"data": cell.pop("world_size", 1), "zero_stage": cell.pop("zero_stage", None)}
        return {"mesh": mesh} | cell

    @field_serializer("cell")
    def _to_flat_cell(self, cell: Cell) -> dict[str, Any]:
        """Where all ranks are replicas, two numbers stand for the mesh."""
        fields = asdict(cell)
        mesh, device = {"mesh": fields.pop("mesh")}, fields.pop("device")
        if cell.mesh.data == cell.world_size:
            mesh = {"world_size": cell.world_size, "zero_stage": cell.zero_stage}
        return fields | mesh | {"device": device}

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_json(path, cls, "counterexample")

    def load_case(self, case_type: type[Case], path: Path) -> Case:
        try:
            case = case_type.from_json(self.case)
            require_runnable(case)
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise BadInput(f"{path}: not a valid case: {cause}") from error
        with parts_fitting(path):
            case.describe()
            case.trait_table()
            ranks = getattr(case, "world_size", self.cell.world_size)
        if case.dtype != self.cell.dtype:
            raise BadInput(f"{path}: the case is {case.dtype} but its cell is {self.cell.dtype}")
        if ranks != self.cell.world_size:
            raise BadInput(f"{path}: the case is for {counted(ranks, 'rank')}, unlike its cell")
        mesh = getattr(case, "mesh", self.cell.mesh)
        if not mesh.has_axes_of(self.cell.mesh):
            raise BadInput(f"{path}: the case's mesh has other axes than its cell's")
        return case

    def write_into(self, folder: Path) -> Path:
        """Save under a name made from the content, so that no other case is overwritten."""
        # The message may differ between runs of one case.
        digest = hashlib.sha256(self._text(exclude={"message"}).encode()).hexdigest()
        path = folder / f"{digest[:10]}.json"
        write_text(path, self._text(exclude={"message"} if self.message is None else None))
        return path

    def _text(self, exclude: set[str] | None) -> str:
        fields = self.model_dump(mode="json", by_alias=True, exclude=exclude)
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"
