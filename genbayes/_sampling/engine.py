"""What every sampler offers: draws from a posterior, a warm start, and its own diagnostics."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from genbayes._model.target import Target
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling import transport  # noqa: F401 - lets an engine's target be pickled
from genbayes._sampling.search.convergence import TINY
from genbayes._sampling.search.modes import Mode
from genbayes._sampling.search.starts import Starts
from genbayes._sampling.workers import Workers


class Draws(NamedTuple):
    """Unconstrained draws `z` and the `statistics` of the `engine` that made them.

    Both are shaped (chain, draw, ...). The statistics have ArviZ's names, and include `lp`, the log
    density that was sampled. `cov_root` is a square root of a rough posterior covariance, and
    `mode` is the mode that the chains began at, if any. Only the engine can read `warm_start`.
    """

    engine: type[Engine]
    z: np.ndarray
    statistics: dict[str, np.ndarray]
    cov_root: np.ndarray
    mode: Mode | None = None
    warm_start: Any = None

    @property
    def flat(self) -> np.ndarray:
        return self.z.reshape(-1, self.z.shape[-1])

    @property
    def energy(self) -> np.ndarray:
        """Minus the log density of each of the `flat` draws."""
        return -self.statistics["lp"].ravel()


class ByChain(NamedTuple):
    """One diagnostic for each chain, with its format and whether it is a bad sign."""

    values: np.ndarray
    pattern: str
    is_bad: np.ndarray


class Health(NamedTuple):
    """A `sampler`'s judgement of its draws: the `checks` it names, and what they should show.

    It `has_momentum` if its energy is that of Hamiltonian dynamics, and so worth a figure.
    """

    sampler: str
    notices: list[str]
    checks: list[str]
    standard: str
    by_chain: dict[str, ByChain]
    has_momentum: bool = False


class Run(NamedTuple):
    """Successive draws, and any `controls`: functions of them whose unweighted mean is 0."""

    z: np.ndarray
    log_weights: np.ndarray
    controls: np.ndarray | None
    autocorrelation_time: float


def is_salvaged(length: int, lengths: list[int]) -> bool:
    """Whether an interrupted chain has at least a tenth as many draws as the longest.

    A small pool may hardly have begun some chains, and all that are kept are cut to the shortest.
    """
    return 10 * length > max(*lengths, 0)


def autocorrelation_time(series: np.ndarray) -> float:
    """The autocorrelation time of the slowest column, from its first autocorrelation."""
    series = series - series.mean(0)
    rho = np.max(np.sum(series[1:] * series[:-1], 0) / (np.sum(series**2, 0) + TINY))
    return (1 + rho) / (1 - rho)


@dataclass(frozen=True)
class Engine(ABC):
    """Turns any posterior of one target into draws. A saved fit records its class's name."""

    starts: Starts
    workers: Workers

    @property
    def target(self) -> Target:
        return self.starts.target

    def on(self, target: Target) -> Self:
        """The same engine, for the same model with other data."""
        return replace(self, starts=replace(self.starts, target=target))

    @abstractmethod
    def sample(
        self,
        weighting: Weighting,
        rng: np.random.Generator,
        *,
        num_samples: int,
        num_warmup: int = 200,
        num_chains: int = 1,
        near: Any = None,
        label: str | None = None,
        found: list[Mode] | None = None,
    ) -> Draws:
        """Draws from one posterior. `near` is the warm start of the same data at a similar rate.

        `found` holds its modes, if they have been sought already. Ctrl-C raises `Interrupted`, with
        any draws that have been made.
        """

    def refit(self, weighting: Weighting, rng: np.random.Generator, **options: Any) -> Draws:
        """Like `sample`, but `near` comes from other data, such as all rows in place of some."""
        return self.sample(weighting, rng, **options)

    def follow(self, weighting: Weighting, rng: np.random.Generator) -> Follower:
        """A chain that starts at this posterior, and can then be moved on to others."""
        return Follower(self, weighting, rng)

    def compile_ahead(self) -> None:  # noqa: B027
        """Begin to compile on another thread, while this one checks the model."""

    def notices(self, weighting: Weighting, draws: Draws) -> list[str]:
        """What the final draws show to be wrong with the posterior itself."""
        return []

    @staticmethod
    def health(statistics: dict[str, np.ndarray]) -> Health:
        """The engine's own diagnostics. They need no model, so a loaded fit has them too."""
        return Health("an unknown sampler", [], ["R-hat", "ESS"], "", {})


@dataclass
class Follower:
    """A chain that follows a posterior as rows arrive. This one samples each posterior anew."""

    engine: Any
    weighting: Weighting
    rng: np.random.Generator
    made: tuple[Any, ...] = ()

    def draw(self, count: int) -> Run:
        """Make `count` more draws, and return all those of the present posterior."""
        self.made += (self.engine.sample(self.weighting, self.rng, num_samples=count).flat,)
        return Run(z := np.concatenate(self.made), np.zeros(len(z)), None, autocorrelation_time(z))

    def has_restarted(self) -> bool:
        """Whether the chain turned out to be stuck, so that its draws must be made again."""
        return False

    def move(self, weighting: Weighting, weights: np.ndarray) -> None:
        """Go on to a posterior under which the present draws have these importance weights."""
        self.weighting, self.made = weighting, ()
