"""A digest of the code that a process has imported, so that the gate can tell that none changed."""

import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_SOURCES = (".py", ".cpp", ".cu")
_COMPILED = (".so", ".dylib")
_COMPILED_BYTES = 2**16
"""A compiled library counts by its size and its start, which holds its build id."""
_NEVER_RUN = {"__pycache__", "include", "tests"}


def code_digest() -> str:
    """It covers whole packages, because libraries import much of themselves only when called."""
    digest = hashlib.sha256(sys.version.encode())
    for name, module in sorted(sys.modules.copy().items()):
        if "." in name or name in sys.stdlib_module_names:
            continue
        # Not getattr: some modules import on any access.
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec is None:
            continue
        # Some libraries put `Path` objects there.
        for root in map(str, spec.submodule_search_locations or filter(None, [spec.origin])):
            for path in _code_files(root):
                try:
                    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  Path is slow.
                        size = os.fstat(file.fileno()).st_size
                        digest.update(os.fsencode(f"{name}{path.removeprefix(root)} {size}\n"))
                        digest.update(
                            file.read(_COMPILED_BYTES if path.endswith(_COMPILED) else size)
                        )
                except OSError:
                    continue
    return digest.hexdigest()[:20]


def _code_files(root: str) -> Iterator[str]:
    if Path(root).is_file():
        yield root
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = sorted(set(subfolders) - _NEVER_RUN)
        for name in sorted(names):
            if name.endswith(_SOURCES + _COMPILED):
                yield f"{folder}/{name}"
