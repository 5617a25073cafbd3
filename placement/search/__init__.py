"""This package searches the groupings of cards, the orders of stages and the splits of layers for the best plan.

Terms:

- A *group* is the cards that run one stage, and a *route* is the groups of one pipeline, in order.
- A *cut* is the layer at which a stage starts, and a *split* is all the cuts of a route.
- The *pool* is the number of tokens that the KV cache holds. The stage with the least room sets it.
- The *value* of a pipeline is what the search minimises: the time per token, or for the goal `context` the negated
  pool. A workload takes `total + weight * peak`, where `total` is the sum of the stages' times, `peak` is the slowest
  stage's time, and `weight` is the number of batches after the first. So one stream without PipeSpec wants the least
  sum, while prefill and several streams want even stages. With PipeSpec, one stream's weight is the chance that its
  speculative chunk is accepted.

The search is three nested loops:

1. `choose.py` tries each tensor-parallel (TP) size, and raises the DCP size only if the context calls for it. Without
   `--context`, it also decides how large a pool to demand.
2. `pipelines.py` runs branch and bound for one TP and DCP size. It takes the routes that `routes.py` lists, with a
   16-bit and an 8-bit KV cache and each number of draft tokens, and computes a cheap lower bound on the value of each.
   It splits them in order of that bound, and stops when the next bound is worse than the best pipeline so far.
3. `split.py` splits the layers along one route, by dynamic programming. Memory limits each stage to a range of last
   layers. Going from stage to stage, it keeps for each cut the Pareto front of the partial splits that end there, by
   total and peak, and drops those that cannot beat the best value so far. What reaches the last layer is optimal.

For several replicas, the routes come from one replica's share of the groups (`shares.py`).

`tables.py` caches the times and capacities that these loops look up. The result is the best one unless the rig has
more groups than `routes.EXHAUSTIVE_GROUPS`, or the search uses up `pipelines.EFFORT`.

`option_checks.py` refuses impossible options before the search, and `cpu.py` plans for the CPU engine without one.
This package may import `cost` and everything below it.
"""
