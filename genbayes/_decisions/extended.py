"""A likelihood that also penalises the loss of its own Bayes act."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.batch_util import promote_batch_shape

from genbayes._decisions import acts
from genbayes._decisions.normalizers import log_normalizer, tilt
from genbayes._decisions.precision import in_float64
from genbayes._decisions.tables import Tabulated
from genbayes._scoring.arrays import Array, as_floats, is_traced, nan_unless, with_rank
from genbayes._scoring.distributions import Normalized
from genbayes._scoring.losses import LossFunction
from genbayes._scoring.quadrature import Quadrature


class ExtendedLikelihood(Tabulated):
    """The distribution f(y) exp(−λ · loss(a, y)) / Z, where a is the Bayes act under f.

    It rewards parameters whose act predicts well under the loss, even if f is wrong. Z depends on
    λ and on the parameters of f, and is what lets λ be learned: without it, λ collapses to 0.

    Z has a closed form for a normal with `Squared`, `Absolute`, `Pinball` or `Huber` and for a
    Laplace with `Absolute`. Otherwise it is summed or integrated. It is finite if the loss is
    bounded below. λ is not identified if the loss only rescales f: for a normal with `Squared` the
    data tell 1/σ² + 2λ alone, and for a Laplace with `Absolute` 1/b + λ.

    Parameters
    ----------
    base
        f, a NumPyro distribution of one number, continuous or discrete.
    loss
        `loss(act, outcome)`, elementwise and written in JAX.
    weight
        λ ≥ 0, fixed or sampled. It is not the learning rate, which applies on top.

    References
    ----------
    Grünwald (2016), Contextuality of misspecification and data-dependent losses, Statistical
    Science 31, equations 5 and 6.

    Examples
    --------
    >>> import genbayes as gb
    >>> import numpyro.distributions as dist
    >>> q = gb.ExtendedLikelihood(dist.Normal(0, 1), gb.losses.Absolute(), weight=2.0)
    >>> print(f"{q.log_normalizer:.4f} {q.log_prob(0.5):.4f}")
    -1.0900 -0.9539
    """

    arg_constraints: ClassVar = {"weight": constraints.nonnegative}
    pytree_data_fields = ("base", "weight")
    pytree_aux_fields = ("loss",)

    def __init__(
        self,
        base: dist.Distribution,
        loss: LossFunction,
        weight: Any,
        *,
        validate_args: bool | None = None,
    ) -> None:
        _require_base(base)
        acts.require_loss(loss)
        weight = as_floats(weight)
        if not is_traced(weight) and not np.all(np.isfinite(weight) & (weight >= 0)):
            raise ValueError(
                f"weight must be finite and at least 0, but is {weight}. To learn it, give it a "
                f"prior on the positive numbers, such as dist.Exponential."
            )
        with jax.numpy_rank_promotion("allow"):
            shape = acts.act_shape(loss, np.broadcast_shapes(base.batch_shape, weight.shape))
        # At a common rank, the parameters stay aligned when `scan` stacks them.
        self.base, self.weight = base.expand(shape), with_rank(weight, len(shape))
        self.loss = loss
        super().__init__(shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return self.base.support

    @property
    def has_enumerate_support(self) -> bool:
        return self.base.has_enumerate_support

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        return self.base.enumerate_support(expand)

    @property
    def act(self) -> Array:
        """The Bayes act under `base`, which is the prediction that the loss judges."""
        return acts.bayes_act(self.loss, self.base)

    @property
    def log_normalizer(self) -> Array:
        """log Z."""
        return self._evaluate(lambda q: jnp.broadcast_to(q._act_and_log_z()[1], q.batch_shape))

    def log_prob(self, value: Any, intermediates: None = None) -> Array:
        value = as_floats(value)
        if not is_traced(value) and np.isnan(value).any():
            raise ValueError("The observations hold NaN. Drop those rows, or fill and mask them.")
        return self._evaluate(ExtendedLikelihood._log_prob, value)

    def _log_prob(self, value: Array) -> Array:
        act, log_z = self._act_and_log_z()
        log_f = Normalized(self.base).log_density
        return self._on_support(lambda y: log_f(y) - self.weight * self.loss(act, y) - log_z, value)

    def _act_and_log_z(self) -> tuple[Array, Array]:
        location, centred = acts.without_location(self.loss, self.base)
        act = acts.best_act(self.loss, centred)
        log_z = log_normalizer(centred, self.loss, self.weight, act)
        return location + act, nan_unless(self.weight >= 0, log_z)

    def _table(self) -> Quadrature:
        with jax.numpy_rank_promotion("allow"):
            location, centred = acts.without_location(self.loss, self.base)
            table, _ = tilt(centred, self.loss, self.weight, acts.best_act(self.loss, centred))
            return table if table.is_discrete else table._replace(nodes=table.nodes + location)

    def _evaluate(self, method: Callable[..., Array], *args: Array) -> Array:
        failure = (
            f"The extended likelihood could not be normalised for {acts.why_no_act(self.loss)} "
            f"Or, if the loss is unbounded below, Z may be infinite at this weight."
        )
        return in_float64(method, self, *args, failure=failure)


@promote_batch_shape.register
def _promote_after_scan(q: ExtendedLikelihood) -> ExtendedLikelihood:
    """NumPyro's `scan` stacks the parameters of its steps, and then calls this to fix the shape."""
    stacked = copy.copy(q)
    stacked.base = promote_batch_shape(q.base)
    dist.Distribution.__init__(stacked, stacked.base.batch_shape)
    return stacked


def _require_base(base: Any) -> None:
    if not isinstance(base, dist.Distribution):
        raise TypeError(f"base must be a NumPyro distribution, but is a {type(base).__name__}.")
    if base.event_shape or isinstance(base, dist.MaskedDistribution):
        raise ValueError(
            "base must be a plain distribution of one number. Call .to_event() or .mask() on the "
            "ExtendedLikelihood, not on its base."
        )
