"""A pytest plugin that keeps the cells of an earlier report, so that two releases do equal work."""

import os
from pathlib import Path

import pytest

from gradoracle.engine.plan import planned_id
from gradoracle.reports.model import Report

VARIABLE = "GRADORACLE_ONLY_CELLS_OF"


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    wanted = {result.id for result in Report.read(Path(os.environ[VARIABLE])).results}
    items[:] = [item for item in items if planned_id(item.callspec.params["cell"]) in wanted]  # type: ignore[arg-type]
