"""vLLM's own KV offload to host memory, sized for a pipeline."""
