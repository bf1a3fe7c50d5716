"""Measurements of gradoracle itself. docs/evidence.md has their methods and figures."""
