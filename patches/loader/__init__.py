"""Reading checkpoints. Only `stage` imports vLLM, so that the checkpoint tools can share the rest."""
