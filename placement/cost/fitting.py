"""The least-squares solver behind the shipped constants and an owner's calibration."""

from collections.abc import Callable

import numpy as np

_MAX_STEPS = 100
_TOLERANCE = 1e-3


def least_squares(residuals: Callable[[np.ndarray], np.ndarray], logs: np.ndarray) -> np.ndarray:
    """Minimise the squared residuals by damped Gauss-Newton from `logs`, or raise ArithmeticError.

    The unknowns are logarithms, so one step size suits them all.
    """
    for _ in range(_MAX_STEPS):
        current = residuals(logs)
        jacobian = np.stack([(residuals(logs + 1e-4 * unit) - current) / 1e-4 for unit in np.eye(len(logs))], axis=1)
        step = np.linalg.lstsq(jacobian, -current, rcond=None)[0]
        step /= max(1, 2 * np.abs(step).max())
        while np.abs(step).max() > _TOLERANCE and np.sum(residuals(logs + step) ** 2) > np.sum(current**2):
            step /= 2
        logs = logs + step
        if np.abs(step).max() <= _TOLERANCE:
            return logs
    raise ArithmeticError("the fit did not converge")
