"""vLLM workers that follow the Plan."""
