"""The least-squares solver behind the shipped constants and an owner's calibration."""

from collections.abc import Callable

import numpy as np

_STEPS = 100
_SETTLED = 1e-3


def least_squares(residuals: Callable[[np.ndarray], np.ndarray], logs: np.ndarray) -> np.ndarray:
    """Damped Gauss-Newton. The unknowns are logarithms, so one step size suits them all."""
    for _ in range(_STEPS):
        here = residuals(logs)
        slopes = np.stack([(residuals(logs + 1e-4 * unit) - here) / 1e-4 for unit in np.eye(len(logs))], axis=1)
        step = np.linalg.lstsq(slopes, -here, rcond=None)[0]
        step /= max(1, 2 * np.abs(step).max())
        while np.abs(step).max() > _SETTLED and np.sum(residuals(logs + step) ** 2) > np.sum(here**2):
            step /= 2
        logs = logs + step
        if np.abs(step).max() <= _SETTLED:
            return logs
    raise ArithmeticError("the fit did not converge")
