"""This package drafts tokens by copying them from a request's own prompt and output.

`index` finds where the end of the text occurred before, `drafter` follows such a match and learns how often it holds,
and `widths` weighs that against MTP and the stages' times. The package may import NumPy, and nothing of vLLM.
"""
