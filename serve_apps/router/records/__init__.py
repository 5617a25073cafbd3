"""This package keeps the router's two SQLite files, in the head's state folder.

`usage` records each request, with no text. `responses` holds stored responses, if the owner has asked for that.

It may import `protocol`.
"""
