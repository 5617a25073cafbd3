"""This package keeps a rank's loaded weights in memory that outlives it, and gives them to the rank that follows.

vLLM's own weight cache needs each quantisation method's help, and ours get none. So `changes` records what loading did
to a newly built model, whatever did it, and repeats that on another. `graph` finds a model's objects, `blocks` holds
the large tensors' memory, and `rank` ties these to a rank's start.

It may import `fingerprint`, and vLLM.
"""
