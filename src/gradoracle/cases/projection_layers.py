"""The layers that only per-example gradients need, beside those of `cases.layers`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from gradoracle.cases.arrays import Array, IntArray
from gradoracle.cases.layers import Convolution, Embedding, Linear


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureNorm:
    """LayerNorm, or RMSNorm if not `centered`, over the last `axes` axes of [N, ..., *features]."""

    kind: Literal["feature-norm"] = "feature-norm"
    inputs: Array
    upstream: Array
    axes: int = 1
    centered: bool = True
    epsilon: float = 1e-5
    bias: bool = False
    layout: str = "contiguous"

    def describe(self) -> str:
        name = "LayerNorm" if self.centered else "RMSNorm"
        return f"{name}({list(self.inputs.shape[-self.axes :])}) on {list(self.inputs.shape)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class ChannelNorm:
    """GroupNorm on [N, channels, *size], or InstanceNorm if `groups` is None. It has a bias."""

    kind: Literal["channel-norm"] = "channel-norm"
    inputs: Array
    upstream: Array
    groups: int | None = None
    epsilon: float = 1e-5
    layout: str = "contiguous"

    def describe(self) -> str:
        name = f"GroupNorm({self.groups}, " if self.groups else "InstanceNorm("
        return f"{name}{self.inputs.shape[1]}) on {list(self.inputs.shape)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Bag:
    """EmbeddingBag. Example n holds rows `inputs[n, : lengths[n]]`. `upstream` is [N, width]."""

    kind: Literal["bag"] = "bag"
    inputs: IntArray
    upstream: Array
    lengths: tuple[int, ...]
    rows: int
    mode: Literal["sum", "mean"] = "sum"

    @property
    def bags(self) -> list[IntArray]:
        return [row[:length] for row, length in zip(self.inputs, self.lengths, strict=True)]

    def describe(self) -> str:
        bags = [bag.tolist() for bag in self.bags]
        return f"EmbeddingBag({self.rows}, {self.upstream.shape[-1]}, {self.mode}) on {bags}"


AnyLayer = Annotated[
    Linear | Convolution | Embedding | FeatureNorm | ChannelNorm | Bag, Field(discriminator="kind")
]


def further_layer_traits(*layers: AnyLayer) -> dict[str, bool]:
    features = [layer for layer in layers if isinstance(layer, FeatureNorm)]
    channels = [layer for layer in layers if isinstance(layer, ChannelNorm)]
    bags = [layer for layer in layers if isinstance(layer, Bag)]
    return {
        "layer-norm": any(layer.centered for layer in features),
        "layer-norm-without-bias": any(layer.centered and not layer.bias for layer in features),
        "rms-norm": any(not layer.centered for layer in features),
        "norm-over-two-axes": any(layer.axes > 1 for layer in features),
        "group-norm": any(layer.groups for layer in channels),
        "group-norm-non-contiguous": any(
            layer.groups and layer.layout != "contiguous" for layer in channels
        ),
        "group-norm-channels-last": any(
            layer.layout == "channels-last" and layer.inputs.ndim > 3 and layer.inputs.shape[1] > 1
            for layer in channels
            if layer.groups
        ),
        "instance-norm": any(not layer.groups for layer in channels),
        "embedding-bag": bool(bags),
        "bag-mean": any(layer.mode == "mean" for layer in bags),
        "row-twice-in-bag": any(len(set(bag)) < len(bag) for layer in bags for bag in layer.bags),
    }


def shape_traits(*layers: AnyLayer) -> dict[str, bool]:
    """A wrong axis shows in different ways on wide, tall and square weights."""
    shapes = [
        (layer.upstream.shape[-1], layer.inputs.shape[-1])
        for layer in layers
        if isinstance(layer, Linear)
    ]
    return {
        "wide-weight": any(outputs < inputs for outputs, inputs in shapes),
        "tall-weight": any(outputs > inputs for outputs, inputs in shapes),
        "square-weight": any(outputs == inputs > 1 for outputs, inputs in shapes),
    }
