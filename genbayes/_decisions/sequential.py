"""The sequential normalised-maximum-likelihood quote, with the estimate taken by any rule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax.flatten_util import ravel_pytree
from numpyro.distributions.constraints import Constraint

from genbayes._decisions.newton import local_minimum
from genbayes._decisions.precision import in_float64
from genbayes._decisions.tables import Tabulated, quantiles, reweighted
from genbayes._decisions.tails import diverges
from genbayes._scoring.arrays import Array, as_floats, is_traced
from genbayes._scoring.distributions import Normalized
from genbayes._scoring.quadrature import Quadrature, quadrature
from genbayes._scoring.rules.normalized import Log
from genbayes._scoring.supports import bounds, checked_observations
from genbayes._scoring.unnormalized import Unnormalized

# A parametric model: a function from the parameters to the distribution of one outcome.
Parametric = Callable[[Any], dist.Distribution]

_NO_ESTIMATE = (
    "The rule's total score has no smooth minimum that could be found from start. Give family "
    "unconstrained parameters (a log scale, logits), a support that does not depend on them, and a "
    "start near the data; and check that past is long and varied enough to fix every parameter."
)
_NO_TOTAL = (
    "The quote could not be summed, because it is much wider than the fitted model, or spreads "
    "over more than about 1,000 counts. Use a longer past, or a continuous family for large counts."
)


def sequential_quote(
    family: Parametric, past: Any, *, start: Any, rule: Callable[[Any, Any], Array] | None = None
) -> dist.Distribution | Unnormalized:
    """Quote the next outcome y in proportion to q(y | θ̂(past, y)).

    Each candidate y gets the density of the model fitted to the past and to y itself. With the log
    score this is sequential normalised maximum likelihood: (k + 1)/(n + 2) for a Bernoulli, and
    N(x̄, sd σ(n + 1)/n) for a normal mean.

    Parameters
    ----------
    family
        Maps unconstrained parameters θ to a NumPyro distribution of one number, smoothly.
    past
        The independent outcomes seen so far.
    start
        Where the search for θ̂ starts: a number, or an array, tuple or dict of them.
    rule
        θ̂ minimises the total of this scoring rule. The default is `rules.Log()`.

    Returns
    -------
    A NumPyro distribution if the sum or integral over y is finite. Otherwise, as is usual when a
    scale is unknown, an `Unnormalized`, which a local rule scores by differentiating through θ̂.

    References
    ----------
    Parry (2014), Local scoring rules and statistical inference in unnormalized models,
    equation 17.

    Examples
    --------
    >>> import genbayes as gb
    >>> import numpyro.distributions as dist
    >>> quote = gb.sequential_quote(lambda a: dist.Bernoulli(logits=a), [1, 1, 1], start=0.0)
    >>> print(f"{quote.mean:.4f}")
    0.8000
    """
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        past = _checked_past(past)
        flat, unravel = ravel_pytree(jax.tree.map(as_floats, start))
        support = _checked_support(family(unravel(flat)))
        checked_observations(past, support, "the family")
        score = Log() if rule is None else rule

        def member(params: Array) -> dist.Distribution:
            return family(unravel(params))

        fitted = jax.jit(lambda at: local_minimum(lambda params: score(member(params), past), at))
        estimate = np.asarray(fitted(flat))
        if np.isnan(estimate).any():
            raise ValueError(_NO_ESTIMATE)

        def log_predictive(y: Array, copies: Array = 1.0) -> Array:
            # JAX remembers the precision at which it has traced a NumPy array, but not its copy.
            outcomes, near = jnp.append(past.copy(), y), jnp.asarray(estimate.copy())
            weights = jnp.append(np.ones(len(past)), copies)
            with jax.numpy_rank_promotion("allow"):
                refitted = local_minimum(lambda at: weights * score(member(at), outcomes), near)
            return Normalized(member(refitted)).log_density(y)

        return _normalized_if_finite(log_predictive, member(estimate), len(past))


def _normalized_if_finite(
    log_predictive: Callable[..., Array], plug_in: dist.Distribution, size: int
) -> dist.Distribution | Unnormalized:
    """Return the predictive as a distribution if its total is finite, and else as `Unnormalized`.

    The total is taken on the nodes of `plug_in`, the model fitted to the `size` past outcomes.
    """
    # One outcome at a time: under vmap, every search would last as long as the slowest.
    compiled = jax.jit(log_predictive)

    def at(y: float, copies: float = 1.0) -> float:
        return float(compiled(float(y), float(copies)))

    @jax.jit
    def summarize() -> tuple[Quadrature, Array, Array]:
        table = quadrature(plug_in)
        return table, plug_in.log_prob(table.nodes), quantiles(table, np.array([0.25, 0.5, 0.75]))

    support = jax.tree.map(np.asarray, plug_in.support)
    fitted, log_plug_in, quartiles = jax.device_get(summarize())
    if np.isnan(quartiles).any():
        raise ValueError(_NO_TOTAL)
    if diverges(at, support, quartiles, size):
        return Unnormalized(log_predictive, support=support)

    log_predictives = np.array([at(y) for y in fitted.nodes])
    with np.errstate(invalid="ignore"):
        log_ratios = log_predictives - log_plug_in
    table, log_total = jax.device_get(jax.jit(lambda: reweighted(fitted, log_ratios, support))())
    if np.isnan(log_total):
        raise ValueError(_NO_ESTIMATE if np.isnan(log_predictives).any() else _NO_TOTAL)
    return SequentialQuote(log_predictive, support, table, log_total)


class SequentialQuote(Tabulated):
    """A sequential quote with a finite total. `log_normalizer` is the log of that total."""

    pytree_data_fields = ("_support", "_quadrature", "log_normalizer")
    pytree_aux_fields = ("_log_predictive",)

    def __init__(
        self,
        log_predictive: Callable[[Array], Array],
        support: Constraint,
        table: Quadrature,
        log_normalizer: float,
    ) -> None:
        self._log_predictive, self._support = log_predictive, support
        self._quadrature, self.log_normalizer = table, log_normalizer
        super().__init__()

    def __repr__(self) -> str:
        return f"SequentialQuote(support={self.support!r})"

    def log_prob(self, value: Any, intermediates: None = None) -> Array:
        return in_float64(SequentialQuote._log_prob, self, as_floats(value), failure=_NO_ESTIMATE)

    def _log_prob(self, value: Array) -> Array:
        log_predictive = jnp.vectorize(self._log_predictive)
        return self._on_support(lambda y: log_predictive(y) - self.log_normalizer, value)

    @property
    def has_enumerate_support(self) -> bool:
        return self.support.is_discrete and bool(np.isfinite(bounds(self.support)).all())

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        if not self.has_enumerate_support:
            return super().enumerate_support(expand)
        lower, upper = bounds(self.support)
        return jnp.arange(int(lower), int(upper) + 1)

    def _table(self) -> Quadrature:
        return jax.tree.map(lambda column: jnp.asarray(column.copy()), self._quadrature)


def _checked_past(past: Any) -> Array:
    if is_traced(past, jnp.add(0, 0)):
        raise TypeError(
            "sequential_quote chooses the type of its result from the values in past, so it cannot "
            "be traced. Build the quote first, outside jit, grad and any model, and use it inside."
        )
    # A copy, because the quote reads the past again whenever it is evaluated.
    past = np.array(past.astype(float) if isinstance(past, pd.Series) else past, dtype=float)
    if past.ndim != 1 or not past.size:
        raise ValueError(
            f"past must be a flat sequence of at least one outcome, but has shape {past.shape}."
        )
    return past


def _checked_support(member: Any) -> Constraint:
    if isinstance(member, Unnormalized):
        raise TypeError(
            "family must give a normalised distribution, even for a local rule: its normaliser "
            "changes with the estimate, and so with y, and does not cancel from the quote."
        )
    if not isinstance(member, dist.Distribution) or member.shape():
        raise TypeError(
            f"family(start) must be a NumPyro distribution of one number, with no batch, but is "
            f"{member!r}."
        )
    return member.support
