"""The adapter protocol, and one subfolder of adapters for each library."""

from gradoracle.backends.protocol import Backend, Context, Run

__all__ = ["Backend", "Context", "Run"]
