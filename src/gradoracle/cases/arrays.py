"""NumPy arrays as fields of a case, with bit-exact JSON and safetensors forms."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator
from safetensors import deserialize
from safetensors.numpy import save

Shape = tuple[int, ...]

GAP_VALUE = 77.0
"""What lies between the elements of a strided tensor, so that it shows if a kernel reads it."""

_NON_FINITE = ("inf", "-inf", "nan")
# safetensors' own NumPy reader lacks bfloat16.
_SAFETENSORS_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (64, 32, 16)},
    "BF16": "bfloat16",
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (64, 32, 16, 8)},
    "BOOL": "bool",
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # It teaches NumPy that name. Its import takes half a second, which few commands need.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


def to_safetensors(arrays: Mapping[str, Any]) -> bytes:
    # safetensors copies an array's memory as it lies, whatever its strides.
    return save({name: np.array(values, order="C") for name, values in arrays.items()})


def from_safetensors(data: bytes) -> dict[str, NDArray[Any]]:
    arrays = {}
    for name, view in sorted(deserialize(data)):  # type: ignore[no-untyped-call]
        if (dtype := view["dtype"]) not in _SAFETENSORS_DTYPES:
            raise ValueError(f"{name} is {dtype}, not one of {', '.join(_SAFETENSORS_DTYPES)}")
        values = np.frombuffer(view["data"], numpy_dtype(_SAFETENSORS_DTYPES[dtype]))
        arrays[name] = values.reshape(view["shape"])
    return arrays


def _to_json(array: NDArray[Any]) -> dict[str, Any]:
    # The shortest decimal form of a float64 reads back as the same bits.
    values = array.ravel().tolist()
    if not np.isfinite(array).all():
        values = [value if math.isfinite(value) else str(value) for value in values]
    return {"shape": list(array.shape), "values": values}


def _from_json(data: Any, dtype: type[np.float64 | np.int64]) -> NDArray[Any]:
    match data:
        case {"shape": list(shape), "values": list(values)}:
            pass
        case _:
            raise ValueError('an array is written {"shape": [...], "values": [...]}')
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape} is not a shape")
    if math.prod(shape) != len(values):
        raise ValueError(f"shape {shape} does not hold {len(values)} values")
    for value in values:
        is_float = type(value) is float or value in _NON_FINITE
        if not (type(value) is int or (is_float and dtype is np.float64)):
            raise ValueError(f"{value!r} is not a value of {dtype.__name__}")
    try:
        return np.array(values, dtype=dtype).reshape(shape)
    except OverflowError as error:
        raise ValueError(f"a value is too large for {dtype.__name__}") from error


Array = Annotated[
    NDArray[np.float64],
    PlainValidator(lambda data: _from_json(data, np.float64)),
    PlainSerializer(_to_json),
]
IntArray = Annotated[
    NDArray[np.int64],
    PlainValidator(lambda data: _from_json(data, np.int64)),
    PlainSerializer(_to_json),
]
