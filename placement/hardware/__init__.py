"""This package describes a rig: its card types, its hosts, their PCIe topology and which cards can form a stage.

It may import `placement.options`, `placement.plan` and `placement.constants`.
"""
