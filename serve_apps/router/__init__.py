"""This package is the router, through which every client reaches the models.

`deployment` hands its settings to `running`, which starts the HTTP `server`. `gateway` checks a request's API key and
reads its body with `requests`, and `intake` fits it to the model with `adapting`. An `exchange` then waits in
`queueing` for a replica, sends the request over the link and relays the answer. If another replica continues a stream,
`splice` joins the two parts. `records` keeps usage and stored responses, and `monitoring` serves the metrics and the
status page.

It may import `protocol`, but not `replica`.
"""
