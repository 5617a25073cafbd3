"""This package is the router's HTTP server.

`connections` runs uvicorn with limits on how many connections are open and how long each may stall. `tcp` asks the
kernel how much of a reply a client has read, and `tls` adds HTTPS.

It imports nothing else of the router.
"""
