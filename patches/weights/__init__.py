"""How weights are held and multiplied: EXL3 experts, the quantised drafter, and what we change around Marlin."""
