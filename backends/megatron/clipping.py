"""Megatron clips inside the steps that `accumulation` lists, so this family adds no variant."""

VARIANTS = ()
