"""The pytest plugin. Every pytest run loads it, so it does nothing until the suite is asked for."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from gradoracle.errors import BadInput, CouldNotCheck
from gradoracle.names import DEFAULT_OUT

OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "backends": ("backend", {"action": "append"}),
    "families": ("family", {"action": "append"}),
    "dtypes": ("dtype", {"action": "append"}),
    "world_sizes": ("world-size", {"action": "append", "type": int}),
    "zero_stages": ("zero-stage", {"action": "append", "type": int}),
    "matching": ("match", {"action": "append"}),
    "shard": ("shard", {}),
    "device": ("device", {}),
    "share_device": ("share-device", {"action": "store_true"}),
    "profile": ("profile", {}),
    "examples": ("examples", {"type": int}),
    "seed": ("seed", {"type": int}),
    "known": ("known", {"action": "append", "type": Path}),
    "no_known": ("no-known", {"action": "store_true"}),
    "strict_range": ("strict-range", {"action": "store_true"}),
    "baseline": ("baseline", {"type": Path}),
    "optional": ("optional", {"action": "store_true"}),
    "out": ("out", {"type": Path}),
    "timeout": ("timeout", {"type": float}),
}
"""For each field of a selection, its flag in `gradoracle run` and how pytest parses it."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradoracle", "gradoracle (pytest --pyargs gradoracle.conformance)")
    for flag, parsing in OPTIONS.values():
        group.addoption(
            f"--gradoracle-{flag}",
            default=None,
            help=f"as `gradoracle run --{flag}`",
            **parsing,
        )


def pytest_configure(config: pytest.Config) -> None:
    if not any(_names_the_suite(argument) for argument in config.args):
        return
    config.addinivalue_line("markers", "xdist_group(name): cells that share a group of ranks")
    if hasattr(config, "workerinput"):
        # A worker parses the original arguments, which may not name this mode.
        config.option.loadgroup = config.workerinput.get("gradoracle_loadgroup", False)
        return
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "loadgroup"

    from gradoracle.engine.session import RECORDER_NAME, Recorder, selection_of

    if not any(isinstance(plugin, Recorder) for plugin in config.pluginmanager.get_plugins()):
        try:
            if not config.option.collectonly:
                _claim_out(config)
            config.pluginmanager.register(Recorder(selection_of(config)), RECORDER_NAME)
        except (BadInput, CouldNotCheck) as error:
            pytest.exit(str(error), error.status)


def _claim_out(config: pytest.Config) -> None:
    from gradoracle.reports.claim import claimed

    option = config.option
    inputs = list(filter(None, [option.gradoracle_baseline, *(option.gradoracle_known or ())]))
    claim = ExitStack()
    config.add_cleanup(claim.close)
    claim.enter_context(claimed(option.gradoracle_out or Path(DEFAULT_OUT), inputs))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["gradoracle_loadgroup"] = node.config.option.dist == "loadgroup"


def _names_the_suite(argument: str) -> bool:
    target = argument.partition("::")[0]
    if target.startswith("gradoracle.conformance"):
        return True
    suite = (Path(__file__).parent / "conformance").resolve()
    return "conformance" in target and Path(target).resolve().is_relative_to(suite)
