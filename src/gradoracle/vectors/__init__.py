"""Stored cases with their expected values, for a runtime that has no Python."""
