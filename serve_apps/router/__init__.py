"""This package is the router, through which every client reaches the models.

`deployment` starts the HTTP `server`. `gateway` checks a request's API key and parses its body with `requests`. An
`exchange` then waits in `queueing` for a replica, sends the request over the link and relays the answer. `monitoring`
serves the metrics and the status page.

It may import `protocol`, but not `replica`.
"""
