"""Warm rank processes under a watchdog.

The driver starts one host, which imports torch and the backends once and forks groups of ranks.
The driver itself imports neither, so no adapter can crash it.
"""
