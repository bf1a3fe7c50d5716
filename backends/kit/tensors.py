"""Between a case's arrays and torch's tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from gradoracle.backends.protocol import Context
from gradoracle.cases.arrays import GAP_VALUE, numpy_dtype

applied_layouts: set[str] = set()
"""Those that `to_tensor` has given out. A rank empties it before each case."""


def torch_dtype(name: object) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, str(name))
    return dtype


def to_tensor(
    values: ArrayLike, dtype: str, context: Context, layout: str = "contiguous"
) -> torch.Tensor:
    """A new tensor on the rank's device. The layout changes its strides, never its values."""
    tensor = torch.tensor(np.array(values), dtype=torch_dtype(dtype), device=context.device)
    applied_layouts.add(layout)
    if layout == "contiguous" or tensor.ndim == 0:
        return tensor
    if layout == "transposed":
        reverse = list(range(tensor.ndim))[::-1]
        return tensor.permute(reverse).contiguous().permute(reverse)
    if layout == "channels-last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor
    if layout == "strided":
        return torch.stack([torch.full_like(tensor, GAP_VALUE), tensor], dim=-1)[..., 1]
    raise ValueError(f"unknown layout {layout!r}")


def snapshot(value: Any) -> NDArray[Any] | None:
    """A copy of a value as it is now, in its own dtype. A sharded tensor is gathered."""
    if value is None:
        return None
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    tensor = value.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(numpy_dtype("bfloat16"))
    # Copied first: NumPy's view would pin the storage, which a sharding wrapper must resize.
    return tensor.clone(memory_format=torch.contiguous_format).numpy()
