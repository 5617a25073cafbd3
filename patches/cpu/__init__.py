"""This package is the CPU engine, which runs the CUDA wheel's scheduler, runner and model code in fp32, uncompiled.

It exists so that tests, the demo and trials run what production runs. It is not meant to be fast. It may import
`worker`, the layers below that, `placement` and vLLM.
"""
