"""A case as JSON arguments and named tensors, and an expectation as tensors; and back."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np

from gradoracle.cases import FORMATS, Array, Case
from gradoracle.cases.arrays import numpy_dtype
from gradoracle.cases.limits import require_runnable
from gradoracle.oracle.expected import Expected, PerRank, Unspecified, Within
from gradoracle.vectors.manifest import TensorReference, Vector
from gradoracle.vectors.tensors import Tensors
from gradoracle.verdict.allowance import Target


def pack_case(case: Case, tensors: Tensors) -> dict[str, Any]:
    """The case's arguments. Its arrays are added to `tensors`, named by their place in it."""

    def pack(part: Any, data: Any, path: tuple[str, ...], dtype: str) -> Any:
        if isinstance(part, np.ndarray):
            return pack_array(part, "/".join(path), dtype, tensors).model_dump(mode="json")
        if is_dataclass(part):
            # A part, such as an optimizer's moments, may have a dtype of its own.
            own = getattr(part, "dtype", None) or dtype
            return {key: pack(getattr(part, key), data[key], (*path, key), own) for key in data}
        if isinstance(part, tuple | list):
            return [pack(each, data[i], (*path, str(i)), dtype) for i, each in enumerate(part)]
        return data

    arguments: dict[str, Any] = pack(case, case.to_json(), (), case.dtype)
    del arguments["options"]  # Settings of a library, of which a set has none.
    return arguments


def pack_array(values: Array, name: str, dtype: str, tensors: Tensors) -> TensorReference:
    if values.dtype.kind == "f":
        if not np.array_equal(FORMATS[dtype].round(values), values, equal_nan=True):
            raise ValueError(f"{name} holds values that {dtype} does not")
        values = values.astype(numpy_dtype(dtype))
    tensors[name] = values
    return TensorReference(tensor=name, dtype=values.dtype.name, shape=values.shape)


def unpack_case(vector: Vector, case_type: type[Case], tensors: Tensors) -> Case:
    def unpack(data: Any) -> Any:
        match data:
            case {"tensor": str(name)}:
                values = tensors[name]
                values = values if values.dtype.kind == "i" else values.astype(np.float64)
                return {"shape": list(values.shape), "values": values.ravel().tolist()}
            case dict():
                return {key: unpack(value) for key, value in data.items()}
            case list():
                return [unpack(value) for value in data]
        return data

    case = case_type.from_json(unpack(vector.arguments))
    require_runnable(case)
    return case


def pack_targets(targets: Mapping[str, Target]) -> dict[str, Any]:
    """One rank's file of expected values."""
    tensors: dict[str, Any] = {}
    for name, target in targets.items():
        tensors |= {f"value/{name}": target.value, f"allowance/{name}": target.allowance}
        if target.norm_allowance:
            tensors[f"norm_allowance/{name}"] = target.norm_allowance
    return tensors


def unpack_expected(vector: Vector, ranks: Sequence[Tensors]) -> dict[str, Expected]:
    """What the oracle said at the export, from each rank's file."""

    def within(name: str, stored: Tensors) -> Within:
        norm = stored.get(f"norm_allowance/{name}")
        value, allowance = stored[f"value/{name}"], stored[f"allowance/{name}"]
        return Within(value, allowance, None if norm is None else float(norm))

    expected: dict[str, Expected] = dict.fromkeys(vector.optional, Unspecified())
    for output in vector.outputs:
        each = [within(output.name, stored) for stored in ranks]
        expected[output.name] = each[0] if output.same_on_all_ranks else PerRank(each)
    return expected
