"""This package starts each rank as a Ray actor on its planned card.

It may import `worker`, the layers below that, `placement`, vLLM and Ray core.
"""
