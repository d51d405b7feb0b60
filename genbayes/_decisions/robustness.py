"""The worst expected loss over a Kullback–Leibler ball round the draws."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import softmax, xlogy

from genbayes._scoring.importance import effective_size

# Across this range the weights run from equal to saturated, to within rounding, and exp is finite.
_LOG_STRENGTHS = -40.0, 700.0


@dataclass(frozen=True, eq=False, repr=False)
class WorstCase:
    """What `worst_case` found.

    Arrays have the axis of `radius`, if it has one, and then the axis of acts, if there is one.

    Attributes
    ----------
    expected_loss
        The largest expected loss within the ball.
    multiplier
        The λ of the weights exp(λ · loss). It is infinite once the ball reaches the distribution
        that puts all its weight on the largest loss.
    weights
        The least favourable weights. They have a first axis of draws, and sum to 1 on it.
    ess
        The effective number of draws behind `expected_loss`, 1 / Σ weights².
    radius
        The radii, as given.
    acts
        The labels of the acts, or None if the losses had no axis of acts.
    """

    expected_loss: NDArray[np.float64]
    multiplier: NDArray[np.float64]
    weights: NDArray[np.float64]
    ess: NDArray[np.float64]
    radius: NDArray[np.float64]
    acts: tuple[Hashable, ...] | None

    @property
    def best_act(self) -> Any:
        """The label of the act with the least worst-case loss, at each radius."""
        if self.acts is None:
            raise ValueError(
                "There is only one act. To compare several, pass worst_case a dict of their losses."
            )
        return np.fromiter(self.acts, dtype=object)[self.expected_loss.argmin(axis=-1)]

    def to_frame(self) -> pd.DataFrame:
        """The worst expected losses, with a row for each radius and a column for each act."""
        return pd.DataFrame(
            np.reshape(self.expected_loss, (self.radius.size, -1)),
            index=pd.Index(np.ravel(self.radius), name="radius"),
            columns=list(self.acts or ["expected loss"]),
        )

    def __repr__(self) -> str:
        table = self.to_frame()
        if self.acts is not None:
            table.insert(table.shape[1], "best act", table.idxmin(axis=1), allow_duplicates=True)
        table.insert(0, "radius", table.index, allow_duplicates=True)
        ess = np.reshape(self.ess, (len(table), -1)).min(axis=1).round().astype(int)
        table.insert(table.shape[1], "ess", ess, allow_duplicates=True)
        body = table.to_string(index=False, float_format="{:.4g}".format)
        return f"Worst expected loss in a KL ball round {len(self.weights)} draws\n{body}"


def worst_case(
    losses: ArrayLike | Mapping[Any, ArrayLike] | pd.DataFrame,
    radius: ArrayLike,
    *,
    min_ess: float = 20,
) -> WorstCase:
    """The worst expected loss over all distributions within `radius` of the draws.

    This is the largest Σ wᵢLᵢ over weights on the S draws with Σ wᵢ log(S wᵢ) ≤ `radius`. It is
    reached at wᵢ ∝ exp(λLᵢ) for some λ ≥ 0. For N(m, s²) losses it tends to m + s√(2 · radius).

    The loss should be one on parameters or on future data: about the data already seen there is
    no uncertainty to guard against.

    Parameters
    ----------
    losses
        The loss under each draw, with draws on the first axis. Several acts go on a second axis,
        in a dict, or in the columns of a data frame.
    radius
        The Kullback–Leibler radius in nats, or a sequence of radii.
    min_ess
        The fewest effective draws that an answer may rest on, capped at half of the draws. A radius
        that leaves fewer is refused, with the largest that does not. Pass 1 if the draws are the
        whole distribution and not a sample from it.

    References
    ----------
    Grünwald (2016), Contextuality of misspecification and data-dependent losses, Statistical
    Science 31, equations 1 and 2.

    Examples
    --------
    >>> import genbayes as gb
    >>> import numpy as np
    >>> damage = np.repeat([0.0, 10.0], [900, 100])
    >>> gb.worst_case({"risk it": damage, "insure": 2.0}, radius=[0, 0.01, 0.1])
    Worst expected loss in a KL ball round 1000 draws
     radius  risk it  insure best act  ess
          0        1       2  risk it 1000
       0.01     1.45       2  risk it  978
        0.1    2.569       2   insure  785
    """
    table, acts = _loss_table(losses)
    radii = _checked_radii(radius)
    if not min_ess >= 1:
        raise ValueError(f"min_ess counts draws, so it must be at least 1, but it is {min_ess}.")
    tilts = [_Tilt(column) for column in table.T]
    _refuse_unsupported(tilts, acts, radii.max(), min(min_ess, len(table) / 2))

    solutions = [(tilt, tilt.strength_at(float(c))) for c in radii.flat for tilt in tilts]
    weights = np.stack([tilt.weights(strength) for tilt, strength in solutions], axis=1)
    multiplier = np.array([strength / tilt.spread for tilt, strength in solutions])
    expected_loss = (weights * np.tile(table, radii.size)).sum(axis=0)

    shape = radii.shape + (() if acts is None else (len(acts),))
    return WorstCase(
        expected_loss=expected_loss.reshape(shape)[()],
        multiplier=multiplier.reshape(shape)[()],
        weights=weights.reshape(len(table), *shape),
        ess=effective_size(weights).reshape(shape)[()],
        radius=radii[()],
        acts=acts,
    )


class _Tilt:
    """The weights exp(strength · loss / spread) on one act's draws, free of the loss's units."""

    def __init__(self, losses: NDArray[np.float64]) -> None:
        self.spread = np.ptp(losses) or 1.0
        self.shortfall = (losses - losses.max()) / self.spread

    def weights(self, strength: float) -> NDArray[np.float64]:
        if strength == np.inf:
            worst = self.shortfall == 0
            return worst / worst.sum()
        return softmax(strength * self.shortfall)

    def strength_at(self, radius: float) -> float:
        return self._solve(_divergence, radius) if radius > 0 else 0.0

    def largest_radius(self, min_ess: float) -> float:
        strength = self._solve(lambda weights: -effective_size(weights), -min_ess)
        return np.inf if strength == np.inf else _divergence(self.weights(strength))

    def _solve(self, increasing: Callable[[Any], float], target: float) -> float:
        """The strength at which a function of the weights reaches `target`; infinite if never."""

        def excess(log_strength: float) -> float:
            return increasing(self.weights(np.exp(log_strength))) - target

        low, high = _LOG_STRENGTHS
        if excess(high) <= 0:
            return np.inf
        return 0.0 if excess(low) >= 0 else np.exp(brentq(excess, low, high))


def _divergence(weights: NDArray[np.float64]) -> float:
    return xlogy(weights, len(weights) * weights).sum()


def _refuse_unsupported(
    tilts: list[_Tilt], acts: tuple[Hashable, ...] | None, radius: float, min_ess: float
) -> None:
    limits = [tilt.largest_radius(min_ess) for tilt in tilts]
    if radius <= min(limits):
        return
    whose = "" if acts is None else f" of act {acts[np.argmin(limits)]!r}"
    # Rounded down, so that the radius in the message is itself accepted.
    largest = Context(prec=3, rounding=ROUND_DOWN).create_decimal(min(limits))
    raise ValueError(
        f"At radius {radius:g} the worst case{whose} would rest on fewer than {min_ess:g} effective"
        f" draws, and would be too low. The largest radius that these draws support is {largest}."
        " Use that, or take more draws."
    )


def _loss_table(losses: Any) -> tuple[NDArray[np.float64], tuple[Hashable, ...] | None]:
    """Losses as a (draws, acts) array, with the labels of the acts."""
    acts = None
    if isinstance(losses, Mapping):
        acts = tuple(losses)
        losses = _stack_acts(losses)
    elif hasattr(losses, "columns"):
        acts = tuple(losses.columns)
    if isinstance(losses, pd.DataFrame | pd.Series):
        losses = losses.astype(float)
    table = np.asarray(losses, dtype=float)
    if table.ndim not in (1, 2) or table.size == 0 or len(table) < 2:
        raise ValueError(
            "losses must have shape (draws,) or (draws, acts), with at least two draws, but has"
            f" shape {table.shape}. Merge any axis of chains into that of the draws."
        )
    if acts is None and table.ndim == 2:
        acts = tuple(range(table.shape[1]))
    table = table.reshape(len(table), -1)
    bad = np.flatnonzero(~np.isfinite(table).all(axis=1))
    if bad.size:
        raise ValueError(
            f"losses is NaN or infinite in {bad.size} of its draws, first in draw {bad[0]}. Give"
            " those draws a finite loss: dropping them would hide the worst cases."
        )
    return table, acts


def _stack_acts(losses: Mapping[Any, ArrayLike]) -> NDArray[np.float64]:
    columns = {act: np.asarray(column, dtype=float) for act, column in losses.items()}
    shapes = {column.shape for column in columns.values()} - {()}
    if [len(shape) for shape in shapes] != [1]:
        found = {act: column.shape for act, column in columns.items()}
        raise ValueError(
            "Each act needs one loss for each of the same draws, or a single number if its loss is"
            f" certain, but the shapes are {found}."
        )
    return np.stack(np.broadcast_arrays(*columns.values()), axis=1)


def _checked_radii(radius: ArrayLike) -> NDArray[np.float64]:
    radii = np.array(radius, dtype=float)
    if radii.ndim > 1 or radii.size == 0 or not np.all(np.isfinite(radii) & (radii >= 0)):
        raise ValueError(
            "radius is a Kullback–Leibler divergence: pass a finite number that is at least 0, or a"
            f" flat sequence of them, not {radius!r}."
        )
    return radii
