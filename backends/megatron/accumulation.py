"""Megatron's training steps. Clipping's property runs the same variants."""

from gradoracle.backends.megatron.layouts import MESH_VARIANTS

VARIANTS = MESH_VARIANTS
