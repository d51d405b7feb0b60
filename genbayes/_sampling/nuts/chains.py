"""Chains that run together, and the draws that they make."""

from typing import NamedTuple

import numpy as np

from genbayes._sampling.engine import Draws
from genbayes._sampling.nuts.kernel import STATISTICS, Chain, ChainDraws
from genbayes._sampling.search.modes import Mode

# Hard but proper posteriors diverge in a few steps in a hundred.
_STUCK_SHARE = 0.2


class ChainGroup(NamedTuple):
    """Chains that share a scale and a target acceptance rate, and any mode that they began at."""

    chains: list[Chain]
    cov_root: np.ndarray
    accept_prob: float
    mode: Mode | None = None


def is_stuck(paths: list[ChainDraws]) -> bool:
    """Whether any chain diverges so often that it may have fallen into a pit."""
    return any(path.statistics["diverging"].mean() > _STUCK_SHARE for path in paths)


def stack(paths: list[ChainDraws], group: ChainGroup) -> Draws:
    """The draws of several chains, cut to the length of the shortest."""
    count, chains = min(len(path.z) for path in paths), [path.end for path in paths]
    found = {
        name: np.stack([path.statistics[name][:count] for path in paths]) for name in STATISTICS
    }
    statistics = {
        "energy": found["energy"],
        "acceptance_rate": found["accept_prob"],
        "n_steps": found["num_steps"].astype(int),
        "diverging": found["diverging"].astype(bool),
        "step_size": np.repeat([[chain.step_size] for chain in chains], count, axis=1),
        "lp": -found["potential_energy"],
    }
    z = np.stack([path.z[:count] for path in paths])
    return Draws(z, statistics, group.cov_root, group.mode, group._replace(chains=chains))


def salvage(made: list[ChainDraws | None], group: ChainGroup) -> Draws | None:
    """The draws of interrupted chains, less any that a small pool had hardly begun."""
    paths = [path for path in made if path is not None]
    longest = max((len(path.z) for path in paths), default=0)
    return stack([p for p in paths if 10 * len(p.z) > longest], group) if longest else None
