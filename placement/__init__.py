"""Pure planning: where each stage of a pipeline belongs, and what it will need and do.

A *rig* has *hosts*, a host has *GPUs*, a *stage* is a run of layers on one tensor-parallel group, a *rank* is one
GPU's worker, and a *replica* is one whole pipeline. Ray's word "node" appears only where Ray is called.
"""
