"""The search for a limit at which the data stop dead, inside the support of q."""

import numpy as np

from genbayes._checks.smoothness.columns import Columns, Probe

# Under a right model, the evidence for a cut passes this in about one fit of e⁸, or 3,000.
_EVIDENCE = 8
# The edge of the data is their outermost 2√n rows: many, and yet a shrinking share of them.
_EDGE_ROWS = 2
_FEWEST_ROWS = 20
# The next rows in predict about 0.8 times the edge's rows at a cut, and twice them if data fade.
_FADING = 1.2
# The true limit is seldom more than this many gaps between rows beyond the last of them.
_GAPS = 4
# Data that come within this many interquartile ranges of where log q ends have not faded by then.
_WALL = 0.15


def _roundest(low: float, high: float) -> float:
    """The number from `low` to `high` that has the fewest digits."""
    if low <= 0 <= high:
        return 0.0
    rounded = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next(value for value in rounded if low <= value <= high)


def find_cuts(data: Columns, probe: Probe, spread: np.ndarray, side: int) -> np.ndarray:
    """For each column, a round limit where its data stop dead, or NaN. `side` is −1 or 1.

    Were q right, a row would as soon lie at its mirror image beyond the last row, at odds of
    q(image) to q(row). That none does is the evidence. It also arises where the data only fade
    sooner than q does, so the edge must hold as many rows as the next ones in predict.
    """
    x, weights = data.x, data.weights
    is_used, total = weights > 0, weights.sum(0)
    edge = side * np.where(is_used, side * x, -np.inf).max(0)
    depth = np.where(is_used, side * (edge - x), np.inf)
    order = np.argsort(depth, axis=0)
    ranks = np.argmax(np.take_along_axis(weights, order, 0).cumsum(0) > _EDGE_ROWS * total**0.5, 0)
    columns = np.arange(x.shape[1])
    last, inner = order[0], order[ranks, columns]
    width = depth[inner, columns]

    # The mirror stands half a gap beyond the last row, so that rounded data do not seem cut.
    gap = np.minimum(np.where(depth > 0, depth, np.inf).min(0), spread)
    odds = np.nan_to_num(probe(side * (2 * depth + gap))[0], nan=-np.inf)
    evidence = np.sum(weights * np.logaddexp(0, odds), 0, where=is_used)
    # Fading is plainest at the very edge, so a row, or its image, counts more the nearer it is.
    nearness = weights * np.nan_to_num(abs(depth / width - 1), nan=1)
    held = np.sum(nearness, 0, where=depth <= width)
    # A fit that is astray may rise steeply towards the edge, which is no sign of fading data.
    images = nearness * np.exp(np.minimum(probe(side * 2 * (depth - width))[0], 0))
    predicted = np.sum(images, 0, where=(depth > width) & (depth <= 2 * width))
    is_cut = (evidence > _EVIDENCE + np.log(2 * len(columns))) & (predicted < _FADING * held)

    reach = _GAPS * width / (_EDGE_ROWS * total**0.5)

    # A density may also end by itself, in a NaN or −inf, where its support says that it goes on.
    limit = (data.upper if side > 0 else data.lower)[last, columns]
    beyond = probe(np.broadcast_to(side * _WALL * spread, x.shape))[0][last, columns]
    has_wall = np.isinf(limit) & ~np.isfinite(beyond)
    is_cut, reach = is_cut | has_wall, np.where(has_wall & ~is_cut, _WALL * spread, reach)
    # A rule whose weight falls towards 0 across the edge expects the data to end there.
    rule_weight = probe(np.zeros(x.shape))[1]
    is_cut &= rule_weight[last, columns] > rule_weight[inner, columns] / 2
    is_cut &= (total >= _FEWEST_ROWS) & (edge != limit)
    ends = np.sort([edge, edge + side * np.minimum(reach, abs(limit - edge))], axis=0).T
    return np.array([_roundest(*e) if cut else np.nan for e, cut in zip(ends, is_cut, strict=True)])
