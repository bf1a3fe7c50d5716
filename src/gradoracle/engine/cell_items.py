"""Every cell as one pytest item."""

import pytest

from gradoracle.engine.plan import Planned, planned_id
from gradoracle.engine.session import HARDWARE_PROPERTY, RESULT_PROPERTY, SHARD_PROPERTY, runner_of
from gradoracle.engine.trial import RunnableCell
from gradoracle.errors import BadInput, CouldNotCheck
from gradoracle.reports.wording import failure_text, printable


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    try:
        planned = runner_of(metafunc.config).plan()
    except (BadInput, CouldNotCheck) as error:
        # An item carries the message, because an xdist worker has no other way to send it.
        metafunc.parametrize("cell", [error], ids=["cannot start"])
        return
    cells = [pytest.param(item, id=planned_id(item), marks=_marks(item)) for item in planned]
    metafunc.parametrize("cell", cells)


def test_cell(cell: Planned | Exception, request: pytest.FixtureRequest) -> None:
    try:
        if isinstance(cell, Exception):
            raise cell
        runner = runner_of(request.config)
        result = runner.check(cell)
    except (BadInput, CouldNotCheck) as error:
        stop = {"stopped_by": printable(str(error)), "status": int(error.status)}
        request.node.user_properties.append((RESULT_PROPERTY, stop))
        pytest.fail(printable(str(error)), pytrace=False)
    request.node.user_properties.append((RESULT_PROPERTY, result.model_dump(mode="json")))
    request.node.user_properties.append((HARDWARE_PROPERTY, runner.hardware))
    if runner.shard:
        request.node.user_properties.append((SHARD_PROPERTY, runner.shard.model_dump()))

    if result.fails_run(runner.selection.strict_range):
        unknown = [finding for finding in result.findings if not finding.known]
        blocks = [failure_text(result, finding, runner.selection.out) for finding in unknown]
        pytest.fail("\n\n".join(blocks), pytrace=False)
    if result.status == "error":
        pytest.fail(printable(f"could not check: {result.reason}"), pytrace=False)
    if result.status in ("known", "fail"):
        pytest.xfail("; ".join(f.deviation or f"range: {f.signature}" for f in result.findings))
    if result.status != "pass":
        pytest.skip(printable(f"{result.status}: {result.reason}"))


def _marks(item: Planned) -> list[pytest.MarkDecorator]:
    if not isinstance(item, RunnableCell):
        return []
    # A group of ranks costs a fraction of a second, so it is shared no more widely than this.
    cell = item.cell
    group = f"{cell.backend}-{cell.family}-{cell.name}-{cell.zero_stage}-{cell.world_size}"
    return [pytest.mark.xdist_group(group)]
