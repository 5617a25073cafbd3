"""This package describes a model without loading it: its layers, its quantisation and the shards that hold each layer.

`family.py` defines what rigserve must know of an architecture, and each module of `families` answers for one.
`config.py` turns those answers into a ModelShape, which is what the planner reads.

It may import `placement.options`, `placement.plan` and `placement.constants`.
"""
