"""The CPU engine: the official CUDA wheel's scheduler, runner and model code, in fp32, with no compiler.

It exists so that tests, the demo and trials run what production runs. It is not meant to be fast.
"""
