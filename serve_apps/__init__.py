"""This package is the Ray Serve application: one engine deployment for each model, behind one router.

`application` builds it, with `versions` to say what a new config restarts. `protocol` holds what `router` and `replica`
share. A request takes this path:

1. `router.gateway` checks the client's API key, reads the body and parses it with `router.requests`.
2. `router.exchange` puts the request in its model's queue, where `router.queueing` holds it until a replica has a free
   sequence and enough KV cache.
3. The exchange sends it to that replica over a TCP connection, `protocol.link`.
4. `replica.link_server` passes it to vLLM's own HTTP app, which `replica.vllm_server` runs in the same process.
5. The answer's chunks return over the link with their token counts, and `router.requests.reply` writes them to the
   client. If the client disconnects, the link closes and vLLM aborts the request.

It may import `cluster`, `placement`, `common` and vLLM's server. It reaches `patches` only through vLLM.
"""
