"""This package plans where each stage of a pipeline runs, and predicts its memory and speed.

A *rig* has *hosts*, a host has *GPUs*, a *stage* is a run of layers on one tensor-parallel group, a *rank* is one
GPU's worker, and a *replica* is one whole pipeline. Ray's word "node" appears only where Ray is called.

Start at `planner.py`, the entry point, and `plan.py`, which defines its result. `hardware` and `models` describe the
inputs, `cost` predicts memory and speed, `search` finds the best pipeline, `explain` puts it into words, and `launch`
and `tuning` derive what a running engine needs. The package may import `rigserve.common`, but no Ray, torch or vLLM.
"""
