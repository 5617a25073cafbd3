"""This package implements `rigserve validate`, which measures any OpenAI endpoint and writes a report.

It may import `report`, `cluster`, `placement` and `common`. It must work in the base install, so it never imports Ray.
"""
