"""`estimate`: the minimum-score estimator, with Godambe standard errors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from genbayes._dependence.design import Dependence
from genbayes._estimation.godambe import godambe, require_full_rank
from genbayes._estimation.identification import identification_of
from genbayes._estimation.minimum import fine_step
from genbayes._model.target import entry_names
from genbayes._sampling.numerics import numerics
from genbayes._sampling.search.whitening import inverse_of
from genbayes._sampling.seeds import seed_of
from genbayes._verbs.preparation import Request, minimisation_of


@dataclass(frozen=True, repr=False)
class Estimate:
    """The result of `gb.estimate`.

    Attributes
    ----------
    params
        The estimate of each latent and deterministic site, on its own scale.
    std_errors
        Their standard errors.
    godambe
        The Godambe information H J⁻¹ H of the latent sites, whose inverse is their covariance. A
        site with more entries than degrees of freedom, such as a simplex, enters in NumPyro's
        unconstrained coordinates.
    names
        The labels of `godambe`'s rows and columns.
    """

    params: dict[str, np.ndarray]
    std_errors: dict[str, np.ndarray]
    godambe: np.ndarray
    names: list[str]

    def summary(self) -> pd.DataFrame:
        """The estimates and their standard errors, with a row for each entry of a site."""
        index = [label for name, x in self.params.items() for label in entry_names(name, x.shape)]
        columns = {"estimate": self.params, "std_error": self.std_errors}
        flat = {k: np.concatenate([x.ravel() for x in v.values()]) for k, v in columns.items()}
        return pd.DataFrame(flat, index=index)

    def __repr__(self) -> str:
        return repr(self.summary())


@numerics()
def estimate(
    model: Callable[..., Any],
    *model_args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    data_sites: Iterable[str] | None = None,
    dependence: Dependence | None = None,
    counts: Any = None,
    rng_key: Any = 0,
    init_strategy: Callable[..., Any] | None = None,
) -> Estimate:
    """The parameters that minimise the total loss, with standard errors that allow a wrong model.

    The covariance is H⁻¹JH⁻¹ (Parry 2014, equations 2 and 3), times the small-sample factor
    G / (G − 1) · (n − 1) / (n − d) for n observed numbers, G independent units and d parameters.
    The priors give only the supports, places to start, and the choice among local minima that fit
    about equally well. The arguments are those of `gb.fit`.

    Examples
    --------
    >>> import genbayes as gb, numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     mean = numpyro.sample("mean", dist.Normal(0, 1))
    ...     gb.loss_factor("y", gb.losses.Squared(), mean, obs=y)
    >>> gb.estimate(model, [1, 2, 3])
          estimate  std_error
    mean       2.0    0.57735
    """
    rng = np.random.default_rng(seed_of(rng_key))
    given = Request(model, model_args, model_kwargs, data_sites, dependence, counts, init_strategy)
    problem = minimisation_of(given, rng)
    target = problem.target
    information = godambe(problem, identification_of(problem), rng)
    require_full_rank(problem, information.whitened)

    # The delta method, by central differences along a square root of the covariance.
    z, size = information.z, target.size
    cov_root = information.cov_root @ np.linalg.cholesky(information.whitened)
    steps = fine_step(z, cov_root) * cov_root.T
    values = target.constrain(np.vstack([z, z + steps, z - steps]))
    # Rounding changes the steps, so the differences are divided by the steps that were taken.
    per_step = np.linalg.inv(((z + steps) - (z - steps)) @ inverse_of(cov_root).T)
    slopes = {
        name: np.tensordot(per_step, np.subtract(x[1 : size + 1], x[size + 1 :], dtype=float), 1)
        for name, x in values.items()
    }
    # A site with more entries than coordinates, such as a simplex, stays unconstrained.
    by_site = [(slopes[s.name].reshape(size, -1).T, cov_root[s.span]) for s in target.latents]
    inverse = inverse_of(np.vstack([a if a.shape == b.shape else b for a, b in by_site]))
    return Estimate(
        params={name: x[0] for name, x in values.items()},
        std_errors={name: np.linalg.norm(slope, axis=0) for name, slope in slopes.items()},
        godambe=inverse.T @ inverse,
        names=target.names,
    )
