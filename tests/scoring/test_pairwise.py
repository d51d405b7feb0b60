"""Ratios from one gradient, against a whole evaluation at each neighbour."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from genbayes import rules
from genbayes._scoring.shortcuts.pairwise import pairwise_log_ratios
from genbayes._scoring.unnormalized import Unnormalized
from tests.scoring.compiling import compiled, quick_jit

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(3, 3)), np.array([0, 2, 1])
VALUES = np.array([[1, 0, 0], [2, 1, 2]])
ITEMS, FIRST, SECOND = np.arange(3), np.array([0, 1, 2]), np.array([1, 2, 2])
SUPPORT = constraints.independent(constraints.integer_interval(0, 2), 1)

PAIRWISE = {
    "ordinal": lambda x, w: w[ITEMS, x].sum() + x @ w @ x,
    "integer products": lambda x, w: (w * jnp.outer(x, x)).sum() + (x @ x) / 7,
    "edges": lambda x, w: w[0] @ (x[FIRST] * x[SECOND]) + w[1, 1] * x[0] * x[1],
    "categories": lambda x, w: jnp.einsum("ia,ij,ja", hot := jax.nn.one_hot(x, 3), w, hot),
    "many categories": lambda x, w: jnp.einsum("ia,ij,ja", hot := jax.nn.one_hot(x, 9), w, hot),
    "two features": lambda x, w: jnp.sin(w[0] * x) @ w @ x**2 - gammaln(x + 1).sum(),
    "total": lambda x, w: w[0, 0] * (x.sum() - 1) ** 2,
    "rounded": lambda x, w: (1.7 * x).astype(int) @ w @ (x // 2),
    "unread infinity": lambda x, w: w[0, 0] * jnp.log(abs(x - np.array([3, 0, 1])))[0] * x[1],
}
OTHERS = {
    "cubic": lambda x, w: (x @ w @ x) * x[0],
    "hidden unit": lambda x, w: jnp.tanh(x @ w).sum(),
    "agreement": lambda x, w: w[0] @ (x[FIRST] == x[SECOND]),
    "table of pairs": lambda x, w: w[x[0], x[1]],
    "lookup in x": lambda x, w: w[0] @ x[x],
    "rows by columns": lambda x, w: (w * jnp.abs(x[:, None] - x[None, :])).sum(),
    "reversed": lambda x, w: w[0] @ jnp.exp(x * x[::-1]),
    "rounded total": lambda x, w: w[0, 0] * (x.sum() / 2).astype(int),
    "narrow total": lambda x, w: w[0, 0] * (100 * x.sum()).astype(jnp.int8),
    "constraint": lambda x, w: jnp.where(x.sum() > 3, -jnp.inf, w[0] @ x),
}


@pytest.mark.parametrize("name", PAIRWISE)
def test_ratios_and_their_gradients_agree_with_whole_evaluations(name):
    neighbours = np.where(np.eye(3, dtype=bool), VALUES[:, None], X)

    def both(w):
        def log_q(x):
            return PAIRWISE[name](jnp.asarray(x), w)

        plain = jax.vmap(jax.vmap(log_q))(neighbours) - log_q(X)
        return jnp.stack([pairwise_log_ratios(log_q, X, VALUES), plain])

    for found, exact in quick_jit(lambda w: jax.jvp(both, (w,), (w.T,)))(W):
        assert np.isfinite(exact).all()
        np.testing.assert_allclose(found, exact, atol=1e-12)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_density_is_declined(name):
    def ratios(w):
        return pairwise_log_ratios(lambda x: OTHERS[name](x, w), X, VALUES)

    assert jax.eval_shape(ratios, W) is None


@pytest.mark.parametrize("rule", [rules.Pseudolikelihood(), rules.Count()], ids=repr)
def test_rows_with_their_own_couplings_and_forbidden_values(rule):
    x = RNG.integers(2, size=(2, 4, 3))
    strength, top = RNG.normal(size=4), np.array([1, 2, 1, 2])

    def total(w, wrap):
        def log_q(x, strength, top):
            allowed = jnp.where(x <= top, w[ITEMS, x], -jnp.inf)
            return wrap(allowed.sum() + strength * (x @ w @ x))

        scores = rule(Unnormalized(log_q, support=SUPPORT, given=(strength, top)), x)
        return scores.sum(), scores

    def run(wrap):
        return compiled(lambda: jax.grad(total, has_aux=True)(jnp.asarray(W), wrap))

    # The second changes no value, but is not a polynomial.
    for found, exact in zip(run(jnp.asarray), run(lambda v: jnp.minimum(v, 1e9)), strict=True):
        assert np.isfinite(exact).all()
        np.testing.assert_allclose(found, exact, atol=1e-11)
