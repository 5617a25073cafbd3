"""This package refuses a request that would harm others, before it enters the engine.

`limits` makes the checks that vLLM leaves to its ranks. `sandbox` runs the two steps whose cost no limit on size can
bound, validating a large body and compiling a grammar, in a process that can be lost. `sandbox_process` is that
process, and `trials` holds the two steps. `app_grammars` keeps vLLM's HTTP app from parsing a grammar first.

It may import `protocol` and vLLM, and nothing else of the replica.
"""
