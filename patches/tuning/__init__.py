"""Finds the fastest variant of each tunable kernel on one card. It times with CUDA events, and needs no profiler."""
