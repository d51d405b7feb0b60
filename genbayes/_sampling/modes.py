"""Local minima of an objective that may be kinked, and the normal approximations round them."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from genbayes._model.target import Objective
from genbayes._sampling.whitening import laplace_scale, stretch

_BOTTOMLESS = -1e30


class Mode(NamedTuple):
    """Where a descent ended. `scale` is None unless that is a true, curved minimum."""

    z: np.ndarray
    value: float
    scale: np.ndarray | None

    @property
    def log_mass(self) -> float:
        """By the normal approximation, up to a constant."""
        return -np.inf if self.scale is None else np.linalg.slogdet(self.scale)[1] - self.value

    @property
    def ran_away(self) -> bool:
        # A funnel falls linearly in log scale, and so underflows long before this depth.
        return self.scale is None and self.value < -1e9


@np.errstate(all="ignore")
def minimise(
    objective: Objective, z: np.ndarray, scale: np.ndarray, *, tolerance: float, max_steps: int
) -> tuple[np.ndarray, float]:
    """BFGS from `z`, with `scale` as its first guess at the width.

    SciPy's versions need a point of small slope on each line, and stall at the first kink.
    This one asks only that the slope rise (the weak Wolfe condition), and converges on kinks.
    """
    value, gradient = objective(z)
    inverse = scale @ scale.T
    for iteration in range(max_steps):
        direction = -inverse @ gradient
        slope = gradient @ direction
        if not slope < -tolerance or value < _BOTTOMLESS:
            break
        # Until there is a curvature to go by, step no further than the width.
        length = min(1, 1 / np.sqrt(-slope)) if iteration < len(z) else 1
        low, high = 0.0, np.inf
        for _ in range(60):
            new_value, new_gradient = objective(z + length * direction)
            new_slope = new_gradient @ direction
            if not (new_value <= value + 1e-4 * length * slope and np.isfinite(new_slope)):
                high = length
            elif new_slope < 0.9 * slope and new_value > _BOTTOMLESS:
                low = length
            else:
                break
            length = (low + high) / 2 if low and high < np.inf else length * (4 if low else 0.25)
        else:
            if low:
                z = z + low * direction
                value = objective(z)[0]
            break
        step, change = length * direction, new_gradient - gradient
        stalled = value - new_value <= 1e-15 * abs(value)
        z, value, gradient = z + step, new_value, new_gradient
        if stalled:
            break
        moved, curvature = inverse @ change, step @ change
        update = np.outer(step, (1 + change @ moved / curvature) / 2 * step - moved) / curvature
        inverse = inverse + update + update.T
    return z, value


def descend(
    objective: Objective, z: np.ndarray, scale: np.ndarray | None
) -> tuple[np.ndarray, float]:
    """Minimise an energy well enough to start a chain, which is sooner if its scale is known."""
    guess, tolerance = (np.eye(len(z)), 1e-4) if scale is None else (scale, 1e-2)
    return minimise(objective, z, guess, tolerance=tolerance, max_steps=100 + 3 * len(z))


@np.errstate(all="ignore")
def is_bottomless(objective: Objective, z: np.ndarray) -> bool:
    """Whether the objective plunges without end below `z`. This needs no matrix."""
    bottom = optimize.minimize(objective, z, jac=True, method="L-BFGS-B", options={"maxfun": 300})
    return bottom.fun < -1e9 * max(1, abs(objective(z)[0]) / 1e6)


def find_mode(objective: Objective, z: np.ndarray) -> Mode:
    """The local minimum below `z`, and the width there."""
    z, value = descend(objective, z, None)
    scale = np.eye(len(z)) / 10
    for _ in range(5):
        scale, is_curved = laplace_scale(objective, z, scale)
        if np.any(np.linalg.norm(scale, axis=1) < 1e-13 * abs(z)):
            break
        # A badly scaled descent stops early, so go on now that the scale is known.
        before = value
        z, value = descend(objective, z, scale)
        if not before - value > 0.1:
            return Mode(z, value, scale if is_curved else None)
    return Mode(z, value, None)


@np.errstate(all="ignore")
def is_typical(objective: Objective, mode: Mode, rng: np.random.Generator) -> bool:
    """Whether the mass lies round the mode. In a funnel, the mode is far down the neck."""
    if mode.scale is None:
        return False
    u = rng.normal(size=(12, len(mode.z)))
    u = np.concatenate([u, -u])
    values, gradients = zip(*map(objective, mode.z + stretch(mode.scale, u)), strict=True)
    misfit = np.mean(abs(np.array(values) - mode.value - np.sum(u**2, axis=1) / 2))
    # The mean gradient over the cloud says how many standard deviations away the mass is.
    pull = np.linalg.norm(np.mean(gradients, axis=0) @ mode.scale)
    return bool(misfit < 2 + len(mode.z) / 2 and pull < 1.5)
