"""Chains that run together, and the draws that they make."""

from typing import NamedTuple

import numpy as np

from genbayes._sampling.nuts.kernel import Chain, ChainDraws
from genbayes._sampling.search.modes import Mode


class Chains(NamedTuple):
    """Chains that share a scale and a target acceptance rate, and any mode that they began at."""

    chains: list[Chain]
    cov_root: np.ndarray
    accept_prob: float
    mode: Mode | None = None


class Draws(NamedTuple):
    """Unconstrained draws and NUTS's statistics, each shaped (chain, draw, ...)."""

    z: np.ndarray
    statistics: dict[str, np.ndarray]
    ensemble: Chains

    @property
    def flat(self) -> np.ndarray:
        return self.z.reshape(-1, self.z.shape[-1])


def stack(paths: list[ChainDraws], ensemble: Chains) -> Draws:
    """The draws of several chains, cut to the length of the shortest."""
    count, chains = min(len(path.z) for path in paths), [path.end for path in paths]
    statistics = {
        name: np.stack([path.statistics[name][:count] for path in paths])
        for name in paths[0].statistics
    }
    statistics["diverging"] = statistics["diverging"].astype(bool)
    statistics["num_steps"] = statistics["num_steps"].astype(int)
    statistics["step_size"] = np.repeat([[chain.step_size] for chain in chains], count, axis=1)
    z = np.stack([path.z[:count] for path in paths])
    return Draws(z, statistics, ensemble._replace(chains=chains))


def salvage(made: list[ChainDraws | None], ensemble: Chains) -> Draws | None:
    """The draws of interrupted chains, less any that a small pool had hardly begun."""
    paths = [path for path in made if path is not None]
    longest = max((len(path.z) for path in paths), default=0)
    return stack([p for p in paths if 10 * len(p.z) > longest], ensemble) if longest else None
