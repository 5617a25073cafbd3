"""This package keeps what processes share through Ray: the progress of each start and the record of each replica.

It may import `placement`, `common` and Ray.
"""
