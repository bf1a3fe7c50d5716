from importlib import metadata, util
from pathlib import Path

from gradoracle.backends.library import Library


def _identify() -> str | None:
    """An unrelated TensorFlow package is also imported as `kfac`, and may be found first."""
    spec = util.find_spec("kfac")
    folders = spec.submodule_search_locations if spec else None
    if not any((Path(folder) / "base_preconditioner.py").is_file() for folder in folders or ()):
        return None
    try:
        return metadata.version("kfac-pytorch")
    except metadata.PackageNotFoundError:
        return None


BACKEND = Library(
    name="kfac-pytorch",
    distribution="kfac-pytorch",
    install="pip install . (in a clone of gpauloski/kfac-pytorch; `pip install kfac` is not it)",
    identify=_identify,
)
