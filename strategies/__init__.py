"""Hypothesis strategies that draw cases, one module for each family."""

from gradoracle.strategies.space import Space

__all__ = ["Space"]
