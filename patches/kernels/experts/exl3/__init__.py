"""Routed experts in the EXL3 format, which exllamav3 defines. `reference` holds the format and the contract."""
