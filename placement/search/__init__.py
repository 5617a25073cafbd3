"""This package searches the groupings of cards, the orders of stages and the splits of layers for the best plan.

It may import `cost`, `hardware` and `models`.
"""
