"""Chains that accept or reject independent proposals, and how far they must be thinned."""

from typing import Any, NamedTuple

import numpy as np

from genbayes._sampling.search.convergence import TINY
from genbayes._scoring.importance import relative_weights

# Past this many proposals for each draw, the normal is too poor a guide to be trusted in the tails.
MAX_THINNING = 8
_THINNINGS = np.r_[1:3:0.2, 3 : MAX_THINNING + 0.1 : 0.5]
# Thinning aims at this autocorrelation time, so that the draws are all but independent.
_AIMED_TIME = 1.05
# A chain forgets its start at its first move, which takes a few steps.
BURN_IN = 32
# The tails whose effective sample size ArviZ reports.
_TAIL = 0.05


class Proposed(NamedTuple):
    """One chain's proposals `z`, with the log of their density, and a threshold for each."""

    z: np.ndarray
    log_density: np.ndarray
    log_uniform: np.ndarray


class Walk(NamedTuple):
    """The draws of one chain, with the steps since the last draw, and how many of those moved."""

    z: np.ndarray
    energy: np.ndarray
    steps: np.ndarray
    moves: np.ndarray


def joined(*parts: Any) -> Any:
    """Successive proposals, or successive walks, of one chain, end to end."""
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def log_weights(energy: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """The log of the posterior's density over the proposal's, or −∞ if it is undefined."""
    return np.where(np.isnan(energy), -np.inf, -energy - log_density)


def thinning_for(log_weight: np.ndarray) -> float:
    """How many steps make one nearly independent draw, or infinity if too many do.

    A chain at weight w stays put unless a proposal's weight beats w times a uniform number, so
    these weights alone tell how long it stays everywhere.
    """
    weights = np.sort(relative_weights(log_weight))
    higher = len(weights) - np.arange(len(weights))
    lower = (np.cumsum(weights) - weights) / (weights + TINY)
    stay = (1 - (higher + lower) / len(weights))[:, None]
    whole, part = np.divmod(_THINNINGS, 1)
    stay = stay**whole * (1 - part + part * stay)
    times = weights @ ((1 + stay) / (1 - stay))
    enough = _THINNINGS[times < _AIMED_TIME * weights.sum()]
    return enough[0] if len(enough) else np.inf


def walk(proposed: Proposed, energy: np.ndarray, count: int) -> Walk:
    """`count` evenly spaced states, in order, of a chain through the proposals with `energy`."""
    weights = log_weights(energy, proposed.log_density[: len(energy)]).tolist()
    state, states = 0, []
    for step, (weight, bar) in enumerate(zip(weights, proposed.log_uniform.tolist(), strict=False)):
        if weight > weights[state] + bar:
            state = step
        states.append(state)
    ends = np.linspace(BURN_IN - 1, len(states) - 1, count + 1).round().astype(int)
    kept = np.array(states)[ends[1:]]
    moves = np.cumsum(np.equal(states, np.arange(len(states))))[ends]
    return Walk(proposed.z[kept], energy[kept], np.diff(ends), np.diff(moves))


def efficiency(walks: list[Walk]) -> float:
    """The least effective sample size of any coordinate's mean or tail, as a share of the draws.

    Distinct states are all but independent, so what is lost is that a state counts once for each
    draw that the chain stays there.
    """
    z, is_new = np.concatenate([w.z for w in walks]), np.array([w.moves > 0 for w in walks])
    is_new[:, 0] = True
    stays = np.diff(np.flatnonzero(is_new), append=len(z))
    low, high = np.quantile(z, [_TAIL, 1 - _TAIL], axis=0)
    least = 1.0
    for values in (z, z <= low, z >= high):
        squares = (values[is_new.ravel()] - values.mean(0)) ** 2
        least = min(least, np.min(stays @ squares / (stays**2 @ squares + TINY)))
    return least
