"""Starting the host before the driver's own imports, so that both import at once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from gradoracle.ranks.launch import Launch
from gradoracle.ranks.launcher import Launcher


def early_host(
    backends: Sequence[str], matching: Sequence[str], device: str, out: Path, workers: int | None
) -> AbstractContextManager[Launcher | None]:
    """None where the cells will probably go to workers, which have hosts of their own."""
    may_be_small = len(backends) == 1 and bool(matching)
    is_alone = may_be_small if workers is None else workers < 2
    if not is_alone or not device.isalpha() or Launch.from_environment():
        return nullcontext()
    return closing(Launcher(device, out / "logs" / "main.log", preload=backends))
