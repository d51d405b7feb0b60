"""`prequential`: the loss of predicting each row from the rows before it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from genbayes._dependence.design import Dependence
from genbayes._rates.choices import as_selector
from genbayes._rates.costs import MISSED_MODE, Costs, is_noise, one_nat
from genbayes._rates.selector import Selector
from genbayes._rates.sequential import Pass, checked_scorer
from genbayes._sampling.choices import SamplerOptions, engine_for
from genbayes._sampling.numerics import numerics
from genbayes._sampling.seeds import new_seed, seed_of
from genbayes._sampling.workers import Workers
from genbayes._scoring.settings import check_count, check_option
from genbayes._verbs.preparation import Request, problem_of

# The start that a notice advises has to hold in another run, whose draws may reach further into a
# tail. So it lies past every step that would be noise by a standard this many times stricter.
_MARGIN = 10


@dataclass(frozen=True, repr=False)
class Prequential:
    """The result of `gb.prequential`. Lower is better.

    Attributes
    ----------
    pointwise
        The loss of each row from `start` on, in order.
    mcse
        The Monte Carlo error of `total`.
    start
        How many rows were not scored. Compare only totals that start at the same row.
    eta
        The learning rate.
    notices
        What its selector found wrong, and whether a few steps make `total` mere noise.
    """

    pointwise: np.ndarray
    mcse: float
    start: int
    eta: float
    notices: tuple[str, ...] = ()

    @property
    def total(self) -> float:
        """The sum of `pointwise`."""
        return float(self.pointwise.sum())

    def __repr__(self) -> str:
        summary = (
            f"Prequential loss {self.total:.2f} (Monte Carlo error {self.mcse:.2f}) at eta = "
            f"{self.eta:.4g}, over steps {self.start} to {self.start + len(self.pointwise) - 1}"
        )
        return "\n- ".join([summary, *self.notices])


def _noise_notices(costs: Costs, nat: float, start: int, can_switch: bool) -> tuple[str, ...]:
    """A notice if some steps swamp the total. They stay in it, so that models share their rows."""
    noisy = start + np.flatnonzero(is_noise([costs], nat))
    if not len(noisy):
        return ()
    later = max(noisy[-1], start + np.flatnonzero(is_noise([costs], nat / _MARGIN)).max(initial=0))
    cures = ["narrow the priors"]
    if can_switch:
        cures.insert(0, "use variant='predictive'")
    if later + 1 < start + len(costs.pointwise):
        cures.insert(0, f"pass start={later + 1} for every model that you compare")
    where = f"step {noisy[0]}" if len(noisy) == 1 else f"{len(noisy):,} steps up to {noisy[-1]}"
    return (
        f"The total is swamped by the Monte Carlo error of {where}, where the prior still rules "
        f"the prediction. To mend that, {', or '.join(cures)}.",
    )


@numerics()
def prequential(
    model: Callable[..., Any],
    *model_args: Any,
    eta: float | Selector | None = None,
    variant: str | None = None,
    start: int | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    data_sites: Iterable[str] | None = None,
    dependence: Dependence | None = None,
    counts: Any = None,
    rng_key: Any = 0,
    num_samples: int = 1000,
    progress_bar: bool = True,
    init_strategy: Callable[..., Any] | None = None,
) -> Prequential:
    """The untempered loss of each row, predicted by the eta-posterior of the rows before it.

    With a local rule in a `score_factor`, totals compare models that have no normaliser or have
    improper priors. Arguments that are not listed are those of `gb.fit`.

    Parameters
    ----------
    eta
        A positive number, or a selector of one rate, which sees all the rows.
    variant
        "predictive", the default for a likelihood, is minus the log predictive density; at eta = 1
        its total is minus the log marginal likelihood. "randomized", the default for a loss or
        score, is the posterior mean of the loss. "in-model" is the loss at the posterior mean.
    start
        How many rows are not scored. It defaults to 0, or, for a score or an improper prior, whose
        posterior needs some rows to be proper, to max(20, 2d) for d parameters.
    num_samples
        The fewest draws behind each prediction.

    Examples
    --------
    >>> import genbayes as gb, numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     theta = numpyro.sample("theta", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(theta, 1), obs=y)
    >>> round(gb.prequential(model, [1, 2, 3], eta=1, progress_bar=False).total)
    6
    """
    selector = as_selector(eta)
    if not selector._is_one_rate:
        raise ValueError(
            f"{selector!r} centres its adjustment on all the rows, so nothing would be predicted. "
            "Use one rate: a number, gb.SafeBayes() or gb.InformationMatching()."
        )
    check_count("num_samples", num_samples, 64, 100_000)
    rng = np.random.default_rng(seed_of(rng_key))
    given = Request(model, model_args, model_kwargs, data_sites, dependence, counts, init_strategy)
    make_engine = partial(engine_for, Workers(None, progress_bar), SamplerOptions())
    problem = problem_of(given, rng, make_engine, 1, num_samples)
    target = problem.target
    variants = ("predictive",) * target.is_likelihood + ("randomized", "in-model")
    variant = variants[0] if variant is None else variant
    check_option("variant", variant, variants)
    if start is None:
        needs_rows = target.has_improper_prior or any(s.kind == "score" for s in target.sites)
        start = max(20, 2 * target.size) if needs_rows else 0
    check_count("start", start, int(target.has_improper_prior))

    steps = problem.design.steps(None)
    scorer = checked_scorer(problem, steps, variant, start, "prequential")
    choice = selector._choose(problem, rng)
    nat = one_nat(target, choice.eta)
    run = replace(scorer, nat=nat, min_draws=num_samples).run
    passes = [Pass(choice.eta, steps, new_seed(rng))]
    (costs,) = problem.engine.workers.map(run, passes, label="Prequential")
    mcse = np.sqrt(costs.variance())
    can_switch = target.is_likelihood and variant != "predictive"
    # The log of a mean density errs by half a nat if it rests on four draws, and far more on fewer.
    standard = nat / 2 if variant == "predictive" else nat
    notices = choice.notices + _noise_notices(costs, standard, start, can_switch)
    notices += (MISSED_MODE.format("the total is"),) if costs.missed else ()
    return Prequential(costs.pointwise, float(mcse), start, choice.eta, notices)
