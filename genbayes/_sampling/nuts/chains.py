"""Chains that run together, and the draws that they make."""

from typing import NamedTuple

import numpy as np

from genbayes._sampling.engine import Draws, Engine, is_salvaged
from genbayes._sampling.nuts.kernel import STATISTICS, Chain, ChainDraws
from genbayes._sampling.search.modes import Mode

# Hard but proper posteriors diverge in a few steps in a hundred.
_STUCK_SHARE = 0.2


class ChainGroup(NamedTuple):
    """Chains that share a covariance and a target acceptance rate, and any mode they began at."""

    chains: list[Chain]
    cov_root: np.ndarray
    accept_prob: float
    mode: Mode | None = None


def is_stuck(made: list[ChainDraws]) -> bool:
    """Whether any chain diverges so often that it may have fallen into a pit."""
    return any(draws.statistics["diverging"].mean() > _STUCK_SHARE for draws in made)


def stack(engine: type[Engine], made: list[ChainDraws], group: ChainGroup) -> Draws:
    """The draws of several chains, cut to the length of the shortest, under ArviZ's names."""
    count, chains = min(len(draws.z) for draws in made), [draws.end for draws in made]
    found = {name: np.stack([x.statistics[name][:count] for x in made]) for name in STATISTICS}
    statistics = {
        "energy": found["energy"],
        "acceptance_rate": found["accept_prob"],
        "n_steps": found["num_steps"].astype(int),
        "diverging": found["diverging"].astype(bool),
        "step_size": np.repeat([[chain.step_size] for chain in chains], count, axis=1),
        "lp": -found["potential_energy"],
    }
    z = np.stack([draws.z[:count] for draws in made])
    return Draws(engine, z, statistics, group.cov_root, group.mode, group._replace(chains=chains))


def salvaged(made: list[ChainDraws | None]) -> list[ChainDraws]:
    """The draws of the interrupted chains that are worth keeping."""
    begun = [draws for draws in made if draws is not None]
    return [draws for draws in begun if is_salvaged(len(draws.z), [len(one.z) for one in begun])]
