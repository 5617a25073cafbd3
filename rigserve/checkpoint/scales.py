"""Find unusable scales from their bit patterns, because NumPy has neither BF16 nor FP8."""

import numpy as np

# Each dtype maps to an integer type of its width, and to the bits that are all set in an infinity or a NaN.
_NOT_FINITE = {"F8_E4M3": ("u1", 0x7F), "BF16": ("<u2", 0x7F80), "F16": ("<u2", 0x7C00), "F32": ("<u4", 0x7F800000)}
_MULTIPLIES_A_WEIGHT = (".weight_scale_2", ".weight_global_scale")


def is_scale(tensor: str, dtype: str) -> bool:
    return tensor.endswith(("_scale", "_scale_2")) and dtype in _NOT_FINITE


def scale_fault(tensor: str, dtype: str, data: np.ndarray) -> str | None:
    """Describe what is wrong with these scales, or return None. `data` holds a whole number of them, as uint8."""
    word, bits = _NOT_FINITE[dtype]
    if (data.view(word) & bits).max() == bits:
        return f"{tensor} holds a scale that is not finite"
    if dtype == "F32" and tensor.endswith(_MULTIPLIES_A_WEIGHT) and data.view("<f4").min() < np.finfo("f4").tiny:
        return f"{tensor} holds a scale that is not above zero"
    return None
