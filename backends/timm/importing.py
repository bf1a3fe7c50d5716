"""Importing timm's files, also where `import timm` fails for want of torchvision."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from traceback import walk_tb
from types import ModuleType

_PACKAGES = ("timm", "timm.optim", "timm.utils")
_PATCH = (
    "patched: `import timm` fails without a working torchvision, so its optimizer and clipping "
    "files were imported without their packages' `__init__.py`"
)


@cache
def patches() -> tuple[str, ...]:
    """For an observation's notes."""
    try:
        import_module("timm")
    # A torchvision that was built for another torch raises the last two.
    except (ImportError, RuntimeError, OSError) as error:
        if "torchvision" not in f"{error} {_files_of(error)}":
            raise
        return (_PATCH,)
    return ()


def has_file(name: str) -> bool:
    """Whether this release has a module such as `optim.adafactor_bv`."""
    spec = find_spec("timm")
    assert spec is not None
    return Path(str(spec.origin)).parent.joinpath(*name.split(".")).with_suffix(".py").is_file()


def timm_module(name: str) -> ModuleType:
    """Such as `utils.agc`."""
    if not patches():
        return import_module(f"timm.{name}")
    try:
        for package in _PACKAGES:
            spec = find_spec(package)
            assert spec is not None
            sys.modules[package] = module_from_spec(spec)
        return import_module(f"timm.{name}")
    finally:
        # Other libraries in this process must not take the empty packages for timm.
        for loaded in [each for each in sys.modules if each.partition(".")[0] == "timm"]:
            del sys.modules[loaded]


def _files_of(error: BaseException) -> list[str]:
    return [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
