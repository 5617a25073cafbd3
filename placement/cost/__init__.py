"""This package predicts the memory and the speed of a stage, of a link and of a whole pipeline.

It may import `hardware`, `models` and everything below them.
"""
