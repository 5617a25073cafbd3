"""Each module here measures one section of a validation run, such as decode speed or answer quality.

It may import `client`, `validate.folder` and `validate.results`.
"""
