"""This package describes a model without loading it: its layers, its quantisation and the shards that hold each layer.

It may import `placement.options`, `placement.plan` and `placement.constants`.
"""
