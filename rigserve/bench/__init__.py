"""Benchmarks. Each times our code beside its peer, in one run, on one card."""
