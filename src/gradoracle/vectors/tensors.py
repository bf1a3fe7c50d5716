"""Safetensors files, with bfloat16, which safetensors' own NumPy reader lacks."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize
from safetensors.numpy import save

from gradoracle.cases.files import MAX_FILE_BYTES
from gradoracle.errors import BadInput
from gradoracle.vectors.manifest import StoredFile

Tensors = dict[str, NDArray[Any]]

_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U64": np.uint64,
    "U32": np.uint32,
    "U16": np.uint16,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


class Unreadable(Exception):
    """The message is the cause, without the path."""


def read_tensors(path: Path) -> Tensors:
    return _parse(_read_bytes(path))


def store(tensors: Mapping[str, Any], folder: Path, file: str) -> StoredFile:
    """Write one file of a set."""
    # safetensors copies an array's memory as it lies, whatever its strides.
    data = save({name: np.array(values, order="C") for name, values in tensors.items()})
    path = folder / file
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return StoredFile(file=file, sha256=hashlib.sha256(data).hexdigest())


def load(stored: StoredFile, folder: Path) -> Tensors:
    """Read one file of a set, if it is still as it was exported."""
    path = folder / stored.file
    try:
        data = _read_bytes(path)
        if hashlib.sha256(data).hexdigest() != stored.sha256:
            raise Unreadable("its SHA-256 is not the manifest's, so it changed after the export")
        return _parse(data)
    except Unreadable as error:
        raise BadInput(f"{path}: {error}") from error


def _read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise Unreadable("not a plain file")
        if size > MAX_FILE_BYTES:
            raise Unreadable(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise Unreadable(error.strerror) from error


def _parse(data: bytes) -> Tensors:
    try:
        views = dict(deserialize(data))  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise Unreadable(f"not valid safetensors, or cut short: {error}") from error
    tensors = {}
    for name, view in sorted(views.items()):
        if view["dtype"] not in _DTYPES:
            raise Unreadable(f"{name} is {view['dtype']}, not one of {', '.join(_DTYPES)}")
        try:
            values = np.frombuffer(view["data"], _DTYPES[view["dtype"]])
            tensors[name] = values.reshape(view["shape"])
        except ValueError as error:
            raise Unreadable(f"{name} has an impossible shape: {error}") from error
    return tensors
