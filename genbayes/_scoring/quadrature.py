"""Sums and integrals against a one-dimensional distribution, from its log density alone.

Nothing here needs a quantile function, so every result is differentiable in the parameters. Each
table of nodes and weights must recover a total probability of 1, and gives NaN if it does not.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from numpy.polynomial import legendre

from genbayes._scoring.arrays import Array, as_floats, column, is_traced, namespace, nan_unless
from genbayes._scoring.distributions import Normalized, as_density, name_of
from genbayes._scoring.modes import Link, find_modes
from genbayes._scoring.supports import bounds, is_box
from genbayes._scoring.unnormalized import Unnormalized

# A finite range up to this long is summed whole; otherwise a window about the mean is.
LONGEST_RANGE = 10_000
WINDOW = 1024

# Panels end at sinh(these) widths from a mode: even near it, and far enough for a Cauchy tail.
_PANEL_EDGES = np.array([0.5, 1, 1.5, 2, 2.5, 3, 3.6, 4.5, 6, 9, 14, 22, 34])
_POINTS, _WEIGHTS = legendre.leggauss(10)
# On an interval, panels also end at these logits, which reach to within 0.03% of either end.
_LOGIT_EDGES = np.array([-8, -6, -4.5, -3, -2, -1, 1, 2, 3, 4.5, 6, 8.0])
# How much further a second table reaches. It is not a whole number, so its nodes are new ones.
_STRETCH = 1.7
# The share of floating point's exponent range that a weight may use. The rest is for gradients.
_USABLE_EXPONENT = 0.8

# The mass that a table may miss, in double and in single precision: well above its rounding error.
_TOLERANCE, _SINGLE_TOLERANCE = 1e-6, 1e-3
# A sum may miss more, because a negative binomial's total is only as good as JAX's betaln, 1e-6.
_SUM_TOLERANCE = 1e-5


class Quadrature(NamedTuple):
    """A table of nodes and weights, such that E f(X) ≈ Σₖ exp(log_weights[k]) f(nodes[k]).

    Both have the shape (nodes, *batch). Every node lies in the support. Nodes with a positive
    weight are in increasing order, and those of a discrete distribution are integers.
    """

    nodes: jax.Array
    log_weights: jax.Array

    @property
    def is_discrete(self) -> bool:
        return jnp.issubdtype(self.nodes.dtype, jnp.integer)

    def mean(self, values: Array) -> jax.Array:
        """Return Σ weights · values, or NaN if the outermost nodes still add to an integral."""
        weights = jnp.exp(self.log_weights)
        used = weights != 0
        terms = weights * jnp.where(used, values, 0.0)
        if self.is_discrete:
            return terms.sum(0)
        rank = jnp.cumsum(used, axis=0)
        outermost = (rank <= 1) | (rank >= rank[-1:])
        unfinished = jnp.abs(terms * outermost).sum(0) > _tolerance() * jnp.abs(terms).sum(0)
        return nan_unless(~unfinished, terms.sum(0))

    def tail_masses(self) -> tuple[jax.Array, jax.Array]:
        """The probability below and above each node; an atom gives half of itself to each.

        Each is summed from its own end, so both stay accurate far into a tail.
        """
        weights = jnp.exp(self.log_weights)
        partial = np.full((1, 1), 0.5) if self.is_discrete else _partial_integrals()
        panels = weights.reshape(-1, len(partial), *weights.shape[1:])

        def below(panels: Array) -> Array:
            totals = panels.sum(1, keepdims=True)
            earlier = jnp.concatenate([jnp.zeros_like(totals[:1]), jnp.cumsum(totals[:-1], axis=0)])
            return (earlier + jnp.einsum("ij,pj...->pi...", partial, panels)).reshape(weights.shape)

        return below(panels), below(panels[::-1, ::-1])[::-1]


def quadrature(q: Any, split: Any = None, *, detail: Any = None) -> Quadrature:
    """Nodes and log weights for integrating against `q`, a distribution of one number.

    `split` is a point at which the integrand has a kink; it broadcasts with the batch shape of
    `q`. `detail` is a second density that shapes the integrand, and whose modes get nodes too.

    The log weights are NaN wherever they miss more than 1e-6 of the mass (1e-5 for a sum, and
    1e-3 in single precision): counts spread over more than `WINDOW` values, point masses inside
    a continuous distribution, or several narrow modes outside a mixture.
    """
    density = as_density(q)
    if density.support.event_dim or not (density.support.is_discrete or is_box(density.support)):
        raise ValueError(
            f"Summing or integrating needs a distribution of one number, but the support of "
            f"{name_of(density)} is {density.support!r}. Treat each coordinate separately."
        )
    split = None if split is None else as_floats(split)
    shaping = [density] if detail is None else [density, as_density(detail)]
    shape = np.broadcast_shapes(np.shape(split), *(each.batch_shape for each in shaping))

    def tabulate(stretch: float) -> Quadrature:
        if density.support.is_discrete:
            return _summation(density, shape, stretch)
        return _integration(density, shaping, split, shape, stretch)

    with jax.numpy_rank_promotion("allow"):
        nodes, log_weights = tabulate(1.0)
        log_total = logsumexp(log_weights, axis=0)
        # With no normaliser to check against, a table that reaches further has to agree.
        log_expected = 0.0 if density.is_normalized else logsumexp(tabulate(_STRETCH)[1], axis=0)
        complete = is_complete(log_total - log_expected, density.support.is_discrete)
        return Quadrature(nodes, nan_unless(complete, log_weights - log_total))


def expectation(q: Any, function: Callable[[Array], Array], split: Any = None) -> jax.Array:
    """E function(X) under `q`. The function takes and returns arrays of shape (nodes, *batch)."""
    table = quadrature(q, split)
    return table.mean(function(table.nodes))


def _partial_integrals() -> np.ndarray:
    """The matrix that takes a panel's weighted values to the integral up to each of its nodes."""
    size = len(_POINTS)
    coefficients = np.linalg.inv(legendre.legvander(_POINTS, size - 1))
    return legendre.legvander(_POINTS, size) @ legendre.legint(coefficients, lbnd=-1) / _WEIGHTS


def _tolerance() -> float:
    return _TOLERANCE if jnp.result_type(float) == jnp.float64 else _SINGLE_TOLERANCE


def is_complete(log_total: Array, is_discrete: bool) -> jax.Array:
    """Whether nodes whose probabilities sum to exp(`log_total`) cover the distribution."""
    return jnp.abs(log_total) < (max(_tolerance(), _SUM_TOLERANCE) if is_discrete else _tolerance())


def range_length(q: Unnormalized) -> float:
    """How many values a discrete `q` can take; infinity if its parameters decide that."""
    lower, upper = map(as_floats, bounds(q.support))
    return np.inf if is_traced(lower, upper) else np.max(upper - lower) + 1


def window_start(q: Unnormalized, length: int) -> jax.Array:
    """The first of the `length` values of a discrete `q` that are nearest its mean."""
    lower = as_floats(bounds(q.support)[0])
    return jnp.fmax(lower, jnp.floor(jax.lax.stop_gradient(moment(q, "mean"))) - length // 2)


def _summation(q: Unnormalized, shape: tuple[int, ...], stretch: float) -> Quadrature:
    start, upper = map(as_floats, bounds(q.support))
    if (length := range_length(q)) > LONGEST_RANGE:
        length = int(WINDOW * stretch)
        start = window_start(q, length)
    xp = namespace(start, upper)
    values = xp.broadcast_to(start, shape) + column(np.arange(length), len(shape))
    nodes = xp.minimum(values, upper).astype(int)
    log_weights = jnp.where(values <= upper, q.log_density(nodes), -jnp.inf)
    return Quadrature(jnp.asarray(nodes), log_weights)


def moment(q: Unnormalized, name: str) -> Array:
    """The "mean" or "variance" where NumPyro knows it and it is finite, and otherwise NaN."""
    try:
        value = getattr(q.distribution, name) if isinstance(q, Normalized) else np.nan
    except NotImplementedError:
        return np.nan
    return jnp.where(jnp.isfinite(value), value, jnp.nan)


def _integration(
    q: Unnormalized, shaping: list[Unnormalized], split: Any, shape: tuple[int, ...], stretch: float
) -> Quadrature:
    """Return Gauss–Legendre nodes and weights, on panels that end at the modes and at `split`.

    The panels lie in v = asinh((t − centre) / width), for the link t, because even a power tail
    decays fast in v. `shaping` lists the densities whose modes need nodes, with `q` first.
    """
    link = Link.of(q.support)
    modes = [mode for each in shaping for mode in find_modes(each, link)]
    centre, width = modes[0][0], (modes[0][1] + modes[0][2]) / 2

    steps = stretch * column(np.sinh(_PANEL_EDGES), len(shape))
    knots = []
    for mode, left, right in modes:
        knots += [mode - left * steps, mode + column(np.zeros(1), len(shape)), mode + right * steps]
    if link.is_interval:
        # A density on a circle may have its one mode cut in two, at the ends of the interval.
        knots.append(column(_LOGIT_EDGES, len(shape)))
    if split is not None:
        knots.append(jnp.broadcast_to(link.from_support(split), (1, *shape)))
    t = jnp.concatenate([jnp.broadcast_to(knot, (len(knot), *shape)) for knot in knots])
    edges = jnp.sort(jnp.arcsinh((jnp.clip(t, *link.usable_range()) - centre) / width), axis=0)

    half = jnp.diff(edges, axis=0)[:, None] / 2
    v = (edges[:-1, None] + half * (1 + column(_POINTS, len(shape)))).reshape(-1, *shape)
    spans = (half * column(_WEIGHTS, len(shape))).reshape(-1, *shape)

    def evaluate(v: Array, spans: Array) -> Quadrature:
        x, log_slope = link.to_support(centre + width * jnp.sinh(v))
        return Quadrature(x, q.log_density(x) + log_slope + jnp.log(spans * width * jnp.cosh(v)))

    # Far out, a density or its gradient may overflow, and a zero weight would not hide that. So
    # look first, and move the nodes that carry nothing to the mode.
    trial = jax.lax.stop_gradient(evaluate(v, spans).log_weights)
    trial = jnp.where(jnp.isfinite(trial), trial, -jnp.inf)
    used = trial - trial.max(0) > np.log(jnp.finfo(v.dtype).tiny) * _USABLE_EXPONENT
    nodes, log_weights = evaluate(jnp.where(used, v, 0.0), jnp.where(used, spans, 1.0))
    return Quadrature(nodes, jnp.where(used, log_weights, -jnp.inf))
