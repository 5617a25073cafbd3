"""This package keeps pages of the KV cache on each host's disk, through vLLM's offloading connector.

In the scheduler's process, `manager` gives each page a slot, which is the same on every rank. On a rank, `worker` moves
pages between the card and a `page_file`, which `fingerprint` ties to the checkpoint and the layout. `connector` hands
these to vLLM.

It may import the rest of the plugin, and vLLM.
"""
