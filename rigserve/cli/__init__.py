"""The command line. Commands import Ray, torch and vLLM when they run, so that the base install works without."""
