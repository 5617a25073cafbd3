"""This package turns stored validation runs into a report, a plot or a comparison.

It may import `validate.folder` and `validate.results`.
"""
