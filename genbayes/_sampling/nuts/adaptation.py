"""What warm-up learns from each window of steps: a scale, and how cautious a step must be."""

import numpy as np

from genbayes._sampling.nuts.chains import ChainGroup
from genbayes._sampling.nuts.kernel import ChainDraws
from genbayes._sampling.search.whitening import refined_root

_LAST_TUNING = 75
# Until a new step size has settled, divergences say nothing about the posterior.
_SETTLING = 25
USUAL_ACCEPT_PROB = 0.8
_CAUTIOUS_ACCEPT_PROBS = (0.95, 0.99)


def warmup_windows(steps: int, first: int) -> list[int]:
    """Growing windows, each of which ends in a new scale, then one that only tunes the step."""
    last = min(_LAST_TUNING, steps if steps < 20 else max(10, steps // 4))
    windows, left, length = [], steps - last, first
    while left > 0:
        windows.append(length if left >= 2.5 * length else left)
        left -= windows[-1]
        length = int(1.7 * length)
    return [*windows, last]


def rewhiten(group: ChainGroup, paths: list[ChainDraws]) -> ChainGroup:
    u, gradient = np.stack([p.u for p in paths]), np.stack([p.gradient for p in paths])
    # A step longer than this was making up for a scale that has now been mended.
    chains = [chain._replace(step_size=min(chain.step_size, 1.5)) for chain in group.chains]
    return group._replace(chains=chains, cov_root=refined_root(group.cov_root, u, gradient))


def raise_accept_prob(group: ChainGroup, paths: list[ChainDraws]) -> ChainGroup:
    """Aim at a higher acceptance rate, and so a shorter step, if a window kept diverging."""
    diverging = np.concatenate([path.statistics["diverging"][_SETTLING:] for path in paths])
    higher = [rate for rate in _CAUTIOUS_ACCEPT_PROBS if rate > group.accept_prob]
    if higher and diverging.sum() >= max(3, len(diverging) / 200):
        return group._replace(accept_prob=higher[0])
    return group


def is_standard_normal(paths: list[ChainDraws]) -> bool:
    """Whether the whitened posterior is so nearly normal that more windows would add nothing."""
    misfit = np.mean([np.var(path.gradient - path.u, axis=0) for path in paths])
    return bool(misfit < 0.1 and not any(p.statistics["diverging"][10:].any() for p in paths))
