"""This package is the engine deployment. Each replica claims cards, runs vLLM on them and answers the router's calls.

`engine` is the entry point. To start, it finds usable hosts (`launching`), claims cards (with `replanning` if one has
died), checks and tunes them (`preparing`) and loads vLLM (`vllm_server`), under the deadlines in `start_watch`.
`supervision` records crashes, and `autoscaling` decides how many replicas run.

A request arrives at `link_server`, which calls vLLM's HTTP app through `asgi`. The app generates with `metered_llm`,
which counts tokens in the call's `meter`, and `link_server` sends each chunk back with those counts. A stream's
`journal` goes with them, from which `replay` continues the answer on another replica.
`prefixes` tells the router which KV cache a prompt can share, and `checks` refuses what would stop the engine.

It may import `protocol` and vLLM's server, but not `router`.
"""
