"""What the tracer needs to know about particular torch calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradoracle.audit.tape import randomness, shards
from gradoracle.audit.tape.nodes import Conditions, Constant, Custom, Node, tensors_in

CUTS = frozenset({"detach", "detach_", "data", "tensor", "new_tensor", "__deepcopy__"})
EXPORTS = frozenset({"numpy", "tolist", "__array__"})
ESCAPES = frozenset({"item", "__float__"})

WITHOUT_GRADIENT = frozenset(
    """
    attribute size dim numel nelement ndimension stride storage_offset element_size data_ptr
    untyped_storage is_contiguous is_floating_point is_complex get_device __len__ __hash__ __bool__
    __int__ __repr__ __format__ __reduce_ex__ __dir__ __array__ numpy tolist register_hook
    register_post_accumulate_grad_hook retain_grad record_stream share_memory_
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    new new_zeros new_ones new_empty new_full new_empty_strided bernoulli multinomial normal poisson
    argmax argmin argsort isnan isinf isfinite any all equal allclose nonzero
    eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__
    broadcast all_reduce reduce all_gather all_gather_into_tensor gather_object _is_view
    """.split()  # noqa: SIM905
)
_TENSOR_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
# These read only the shape, dtype or device of their other argument.
_FIRST_ARGUMENT_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__" for name in ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem")
)
_SELECTIONS = frozenset({"topk", "sort", "max", "min", "kthvalue", "median", "mode"})
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")
        return attribute if name == "__get__" and attribute in _TENSOR_ATTRIBUTES else "attribute"
    # An overload such as aten.add.Tensor goes by the name of its operator.
    return name.partition(".")[0]


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    target = kwargs.get("out")
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if (in_place or kwargs.get("inplace")) and name != "detach_":
        target = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    return target if isinstance(target, torch.Tensor) else None


def sources_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors whose values a call reads."""
    if name == "new_tensor":
        return list(tensors_in(args[1:]))
    return list(tensors_in(args[:1] if name in _FIRST_ARGUMENT_ONLY else (args, kwargs)))


def conditions_of(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]
) -> Conditions:
    devices = [tensor.device for tensor in tensors]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    if not torch.amp.autocast_mode.is_autocast_available(device.type):
        return Conditions(device)
    enabled = torch.is_autocast_enabled(device.type)
    return Conditions(
        device,
        torch.get_autocast_dtype(device.type) if enabled else None,
        randomness.state_of(device) if randomness.may_draw(name) else None,
    )


def with_choices_fixed(node: Node, output: Any) -> Node:
    """Let a call that picks elements pick the same ones again, however a tie would round."""
    if node.name in _SELECTIONS and isinstance(output, tuple) and node.inputs:
        position, default = {"topk": (2, -1), "kthvalue": (2, -1)}.get(node.name, (1, -1))
        axis = node.argument(position, "dim", node.kwargs.get("axis", default))
        node.function = partial(_picked, axis=-1 if axis is None else axis)
        node.args, node.kwargs = (node.inputs[0], Constant(output[1].clone())), {}
        node.uses_data = True
    elif node.name in CUTS:
        node.function, node.args, node.kwargs = torch.ops.aten.alias, node.inputs[:1], {}
        node.name = "alias"
    return node


def as_custom(function: Any, node: Node) -> Custom | None:
    """An operator from outside torch has a backward pass of its author's, like a function."""
    qualified = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "")
    is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if not is_operator or node.in_place or qualified.startswith(("aten::", "prims::")):
        return None
    return Custom(function, (None,) * len(node.results), frozenset())


def _picked(source: torch.Tensor, indices: torch.Tensor, axis: int) -> tuple[torch.Tensor, ...]:
    kept = indices if indices.ndim == source.ndim else indices.unsqueeze(axis)
    return source.gather(axis, kept).reshape(indices.shape), indices


def opened(function: Any) -> Callable[..., Any] | None:
    """A copy of a composite of torch's whose inner calls are seen, if it hides random ones."""
    if getattr(function, "__name__", "") not in ("multi_head_attention_forward", "gumbel_softmax"):
        return None
    names = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    # Otherwise it would hand itself straight back to the recorder.
    scope = function.__globals__ | dict.fromkeys(names, lambda *_: False)
    copy = type(function)(function.__code__, scope, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy  # type: ignore[no-any-return]


def is_plain(tensor: torch.Tensor) -> bool:
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor.is_nested:
        return False
    dispatch = type(tensor).__torch_dispatch__
    return type(tensor) in _PLAIN_TYPES or dispatch is torch.Tensor.__torch_dispatch__


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or (is_plain(second) and torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def same_values(copy: torch.Tensor | None, tensor: torch.Tensor) -> bool:
    if copy is None or (copy.dtype, copy.device) != (tensor.dtype, tensor.device):
        return False
    is_readable = not tensor.is_meta and tensor.layout == torch.strided
    return is_readable and torch.equal(shards.local(copy), shards.local(tensor))


def compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that keeps an expanded axis as one slice."""
    if shards.is_spread(tensor):
        return tensor.detach().clone()
    tensor = shards.local(tensor)
    if tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor.clone()
    slices = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    return tensor[slices].clone().expand(tensor.shape)
