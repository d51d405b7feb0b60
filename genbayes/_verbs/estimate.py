"""`estimate`: the minimum-score estimator, with Godambe standard errors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from genbayes._dependence.design import Dependence
from genbayes._estimation.godambe import Godambe, godambe
from genbayes._estimation.identification import MAX_CALIBRATED_PARAMETERS, identification_of
from genbayes._estimation.jackknife import POWERS
from genbayes._estimation.minimum import fine_step
from genbayes._estimation.widening import doubts, full_rank
from genbayes._model.target import entry_names, some_of
from genbayes._sampling.numerics import numerics
from genbayes._sampling.search.whitening import inverse_of
from genbayes._sampling.seeds import seed_of
from genbayes._scoring.settings import check_option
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
    df
        The degrees of freedom of each standard error.
    godambe
        The Godambe information H J⁻¹ H of the latent sites, whose inverse is their covariance. A
        site with more entries than degrees of freedom, such as a simplex, enters in NumPyro's
        unconstrained coordinates.
    names
        The labels of `godambe`'s rows and columns.
    notices
        Why any standard error may be far too small.
    """

    params: dict[str, np.ndarray]
    std_errors: dict[str, np.ndarray]
    df: dict[str, np.ndarray]
    godambe: np.ndarray
    names: list[str]
    notices: tuple[str, ...]
    _unbiased_errors: dict[str, np.ndarray]

    def summary(self) -> pd.DataFrame:
        """The estimates, their errors and 95% t intervals, with a row for each entry of a site.

        The jackknife's errors are too large on average, and the intervals take that bias out.
        """
        index = [label for name, x in self.params.items() for label in entry_names(name, x.shape)]
        columns = self.params, self.std_errors, self.df, self._unbiased_errors
        value, error, df, unbiased = (
            np.concatenate([x.ravel() for x in c.values()]) for c in columns
        )
        half = np.where(unbiased > 0, stdtrit(df, 0.975) * unbiased, 0)
        ends = {"2.5%": value - half, "97.5%": value + half}
        return pd.DataFrame({"estimate": value, "std_error": error, "df": df, **ends}, index=index)

    def __repr__(self) -> str:
        return "\n- ".join([repr(self.summary()), *self.notices])


def _errors(information: Godambe, slopes: np.ndarray) -> np.ndarray:
    """A site's standard errors, the same without their bias, and their degrees of freedom."""
    c = slopes.reshape(len(slopes), -1)
    if c.shape[1] <= MAX_CALIBRATED_PARAMETERS:
        return np.reshape(information.errors(c), (3, *slopes.shape[1:]))
    # Each entry's df costs a pass over the rows, so a vast site takes the least of any direction.
    error = np.sqrt(np.sum(c * (information.variance @ c), axis=0))
    least = min(information.errors(level.axes)[2].min() for level in information.found.levels)
    return np.reshape([error, error, np.full(len(error), least)], (3, *slopes.shape[1:]))


def _borrowed(information: Godambe) -> tuple[str, ...]:
    """A notice for the parameters of which the data hold no replicate."""
    if not (names := information.names_along(information.found.unmeasured)):
        return ()
    return (f"With no replicate, the error of {some_of(names)} assumes the other rows' noise.",)


@numerics()
def estimate(
    model: Callable[..., Any],
    *model_args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    data_sites: Iterable[str] | None = None,
    dependence: Dependence | None = None,
    counts: Any = None,
    correction: str = "jackknife",
    rng_key: Any = 0,
    init_strategy: Callable[..., Any] | None = None,
) -> Estimate:
    """The parameters that minimise the total loss, with standard errors that allow a wrong model.

    The covariance is H⁻¹JH⁻¹ (Parry 2014, equations 2 and 3), corrected for small samples. The
    priors give only the supports, places to start, and the choice among local minima that fit about
    equally well. Arguments that are not listed are those of `gb.fit`.

    Parameters
    ----------
    correction
        "jackknife" leaves out each row or cluster in turn (HC3, CR3), with the degrees of freedom
        of Bell and McCaffrey (2002). To reproduce other programs there are "unbiased" (HC2, CR2),
        "stata" (HC1, CR1) and "none".

    Examples
    --------
    >>> import genbayes as gb, numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     mean = numpyro.sample("mean", dist.Normal(0, 1))
    ...     gb.loss_factor("y", gb.losses.Squared(), mean, obs=y)
    >>> gb.estimate(model, [1, 2, 3]).summary().round(3)
          estimate  std_error   df   2.5%  97.5%
    mean       2.0      0.707  2.0 -0.484  4.484
    """
    check_option("correction", correction, tuple(POWERS))
    rng = np.random.default_rng(seed_of(rng_key))
    given = Request(model, model_args, model_kwargs, data_sites, dependence, counts, init_strategy)
    problem = minimisation_of(given, rng)
    target = problem.target
    information = godambe(problem, identification_of(problem), rng, correction)

    # The delta method, by central differences along the frame's axes.
    z, cov_root, size = information.frame.z, information.frame.basis, target.size
    steps = fine_step(z, cov_root) * cov_root.T
    values = target.constrain(np.vstack([z, z + steps, z - steps]))
    # Rounding changes the steps, so the differences are divided by the steps that were taken.
    taken = (z + steps) - (z - steps)
    per_step = np.linalg.inv(taken @ inverse_of(cov_root).T)
    changes = {
        name: np.subtract(x[1 : size + 1], x[size + 1 :], dtype=float) for name, x in values.items()
    }
    slopes = {name: np.tensordot(per_step, change, 1) for name, change in changes.items()}
    # A site with more entries than coordinates, such as a simplex, stays unconstrained.
    by_site = [(slopes[s.name].reshape(size, -1).T, cov_root[s.span]) for s in target.latents]
    inverse = inverse_of(np.vstack([a if a.shape == b.shape else b for a, b in by_site]))
    errors = {name: _errors(information, slope) for name, slope in slopes.items()}
    return Estimate(
        params={name: x[0] for name, x in values.items()},
        std_errors={name: found[0] for name, found in errors.items()},
        df={name: found[2] for name, found in errors.items()},
        godambe=inverse.T @ np.linalg.inv(full_rank(information.variance)) @ inverse,
        names=target.names,
        notices=doubts(information) + _borrowed(information),
        _unbiased_errors={name: found[1] for name, found in errors.items()},
    )
