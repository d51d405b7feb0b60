"""`loo` and `compare`: leave-one-out losses that are right at any eta."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from genbayes._checks.comparability import require_comparable
from genbayes._checks.leave_out import held_out_losses
from genbayes._checks.record import FEWEST_DRAWS
from genbayes._fit import Fit, require_fit
from genbayes._sampling.numerics import numerics
from genbayes._sampling.seeds import seed_of


@dataclass(frozen=True, repr=False)
class Loo:
    """The result of `gb.loo`. Lower is better.

    Attributes
    ----------
    loss
        The total leave-one-out loss. For a likelihood it is minus the elpd.
    se
        Its standard error.
    pointwise
        The loss of each row, or of each cluster or item in order of first appearance. Under
        `counts=` it is the loss of one copy, and a masked row has 0.
    pareto_k
        The Pareto k of each one's importance weights, or 0 where they are too even to need
        smoothing.
    refitted
        Whether each one came from a refit.
    """

    loss: float
    se: float
    pointwise: np.ndarray
    pareto_k: np.ndarray
    refitted: np.ndarray
    _rows: str

    def __repr__(self) -> str:
        return (
            f"Leave-one-out loss {self.loss:.2f} (standard error {self.se:.2f}) on {self._rows}; "
            f"{self.refitted.sum()} refitted"
        )


@numerics()
def loo(fit: Fit, *, rng_key: Any = 0) -> Loo:
    """The untempered loss of each row under the posterior of all the others.

    For a likelihood that is minus the log predictive density, and for a loss or score the
    posterior mean of the loss. It uses ArviZ's Pareto-smoothed importance weights, and refits up
    to 300 rows where they fail or the row has a latent variable of its own. With `dependence`, it
    leaves out a whole cluster, an item's pairs, or a row with its correlated neighbours. Past
    25,000 rows it uses fewer of the draws, down to about 1,000. A row's value is multiplied by its
    weight, whether that comes from `weight=` or from `numpyro.handlers.scale`.

    Examples
    --------
    >>> import genbayes as gb, numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     theta = numpyro.sample("theta", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(theta, 1), obs=y)
    >>> round(gb.loo(gb.fit(model, [1, 2, 3], eta=0.5, progress_bar=False)).loss)
    5
    """
    posterior = require_fit(fit)._posterior
    problem, z = posterior.problem, posterior.draws.flat
    if len(z) < FEWEST_DRAWS:
        raise ValueError(
            f"loo needs at least {FEWEST_DRAWS} draws, not {len(z)}. Raise num_samples."
        )
    problem.require_separate_rows("leave-one-out")
    folds = problem.design.folds(lambda: problem.target.row_gradients(z.mean(0)))
    rng, design = np.random.default_rng(seed_of(rng_key)), problem.design
    losses, pareto_k, refitted = held_out_losses(posterior, folds, rng)
    se = design.standard_error(losses) if design.num_units > 1 else np.nan
    return Loo(float(folds.repeats @ losses), se, losses, pareto_k, refitted, str(design))


@numerics()
def compare(fits: Mapping[str, Fit], *, rng_key: Any = 0) -> pd.DataFrame:
    """A table of leave-one-out losses, best first.

    The columns are `loss` and its `se`; `difference` from the best and its `difference_se`; and
    the number of rows `refitted`. The fits may differ in model, prior and eta, but must apply the
    same loss, with the same weights, to the same observations in the same order. A rule whose form
    follows the support, as `Hyvarinen`'s default weight does, must take the same form in each.
    """
    if not isinstance(fits, Mapping) or len(fits) < 2:
        raise ValueError("compare takes a dict of at least two fits: gb.compare({'a': a, 'b': b}).")
    posteriors = {name: require_fit(fit)._posterior for name, fit in fits.items()}
    require_comparable(posteriors)
    results = {name: loo(fit, rng_key=rng_key) for name, fit in fits.items()}
    best = min(results.values(), key=lambda result: result.loss)
    design = next(iter(posteriors.values())).problem.design
    table = {
        name: {
            "loss": result.loss,
            "se": result.se,
            "difference": result.loss - best.loss,
            "difference_se": design.standard_error(result.pointwise - best.pointwise),
            "refitted": int(result.refitted.sum()),
        }
        for name, result in results.items()
    }
    return pd.DataFrame.from_dict(table, orient="index").sort_values("loss")
