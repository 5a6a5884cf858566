"""Benchmarks. Each builds a lab of its own, and compares within one run."""
