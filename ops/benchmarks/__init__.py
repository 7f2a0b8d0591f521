"""Benchmarks: `make bench-NAME` runs the module NAME."""
