"""Each module here measures one section of a validation run, such as decode speed or answer quality.

The package may import `client`, `validate.folder` and `validate.results`.
"""
