"""This package reads the host that it runs on: its cards, its installed software, its logs and its quarantine list.

It may import `placement`, `common` and NVML.
"""
