"""This package holds the vLLM workers, each of which runs one rank as the Plan says.

It may import `attention`, `loader`, `pipespec`, the layers below those, `placement`, vLLM and Ray core.
"""
