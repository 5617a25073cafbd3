"""This package says in words why a plan was chosen, or why no plan fits.

It may import `search` and everything below it.
"""
