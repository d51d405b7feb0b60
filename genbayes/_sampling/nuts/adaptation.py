"""What warm-up learns from each window of steps: a covariance, and how short a step must be."""

import numpy as np

from genbayes._sampling.nuts.chains import ChainGroup
from genbayes._sampling.nuts.kernel import Chain, ChainDraws
from genbayes._sampling.search.whitening import refined_root

# The longest last window, in which only the step size is tuned. That is time for it to settle.
_LAST_TUNING = 75
# Until a new step size has settled, divergences say nothing about the posterior.
_SETTLING = 25
USUAL_ACCEPT_PROB = 0.8
_CAUTIOUS_ACCEPT_PROBS = (0.95, 0.99)
# Away from a mode the first covariance is poor, so the first window is short.
_FIRST_WINDOW, _FIRST_AT_MODE = 8, 25
# Each window is longer by the first factor. One takes all the steps that are left if they are under
# the second multiple of it, because the next would be cut short.
_GROWTH, _ROOM_FOR_TWO = 1.7, 2.5
# A longer step was making up for a poor covariance. A standard normal is unstable past 2.
_LONGEST_STEP = 1.5
# A normal's whitened gradient equals its position. A gap of less variance costs NUTS little.
_NEARLY_NORMAL = 0.1


def warmup_windows(steps: int, is_at_mode: bool) -> list[int]:
    """The lengths of windows that each end in a new covariance, then of one that tunes the step."""
    last = min(_LAST_TUNING, steps if steps < 20 else max(10, steps // 4))
    windows, left, length = [], steps - last, _FIRST_AT_MODE if is_at_mode else _FIRST_WINDOW
    while left > 0:
        windows.append(length if left >= _ROOM_FOR_TWO * length else left)
        left -= windows[-1]
        length = int(_GROWTH * length)
    return [*windows, last]


def rewhiten(group: ChainGroup, made: list[ChainDraws]) -> ChainGroup:
    """The group with a covariance that has been refined by these draws."""
    u, gradient = np.stack([p.u for p in made]), np.stack([p.gradient for p in made])
    chains = [Chain(z, min(step_size, _LONGEST_STEP)) for z, step_size in group.chains]
    return group._replace(chains=chains, cov_root=refined_root(group.cov_root, u, gradient))


def raise_accept_prob(group: ChainGroup, made: list[ChainDraws]) -> ChainGroup:
    """Aim at a higher acceptance rate, and so a shorter step, if a window kept diverging."""
    diverging = np.concatenate([draws.statistics["diverging"][_SETTLING:] for draws in made])
    higher = [rate for rate in _CAUTIOUS_ACCEPT_PROBS if rate > group.accept_prob]
    # One divergence in 200 steps matters, but fewer than three may be chance.
    if higher and diverging.sum() >= max(3, len(diverging) / 200):
        return group._replace(accept_prob=higher[0])
    return group


def is_standard_normal(made: list[ChainDraws]) -> bool:
    """Whether the whitened posterior is so nearly normal that more windows would add nothing."""
    misfit = np.mean([np.var(draws.gradient - draws.u, axis=0) for draws in made])
    # A step size near a mode settles within ten steps.
    has_diverged = any(draws.statistics["diverging"][10:].any() for draws in made)
    return bool(misfit < _NEARLY_NORMAL and not has_diverged)
