"""A digest of the code that a process has imported, so that the gate can tell that none changed."""

import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_BYTES_READ = 4 * 2**20
"""A larger file, which is a compiled library, counts by its size and its first bytes."""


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
                    with Path(path).open("rb") as file:
                        size = os.fstat(file.fileno()).st_size
                        digest.update(os.fsencode(f"{name}{path.removeprefix(root)} {size}\n"))
                        digest.update(file.read(_BYTES_READ))
                except OSError:
                    continue
    return digest.hexdigest()[:20]


def _code_files(root: str) -> Iterator[str]:
    if Path(root).is_file():
        yield root
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__", "include"})
        for name in sorted(names):
            if name.endswith((".py", ".so", ".dylib", ".cpp", ".cu")):
                yield f"{folder}/{name}"
