"""The executor, which starts each rank on its planned card."""
