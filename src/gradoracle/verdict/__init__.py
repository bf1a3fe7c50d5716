"""Comparison with the oracle, diagnosis, and known deviations."""
