"""This package probes and checks a host, joins it to a Ray cluster, and claims its cards for replicas.

It may import `placement`, `common`, NVML and Ray core, but not torch, Triton or vLLM.
"""
