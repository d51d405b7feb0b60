"""`fit`: choose the learning rate, and sample the posterior."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from genbayes._checks.findings import Findings
from genbayes._checks.record import Posterior, Record
from genbayes._dependence.design import Dependence
from genbayes._fit import Fit
from genbayes._rates.choices import as_selector
from genbayes._rates.selector import Selector
from genbayes._reporting.conversion import axis_labels, axis_names
from genbayes._sampling.choices import SamplerOptions, engine_for
from genbayes._sampling.numerics import numerics
from genbayes._sampling.seeds import seed_of
from genbayes._sampling.workers import Interrupted, Workers
from genbayes._scoring.settings import check_count
from genbayes._verbs.preparation import Request, problem_of


@numerics()
def fit(
    model: Callable[..., Any],
    *model_args: Any,
    eta: float | Selector | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    data_sites: Iterable[str] | None = None,
    dependence: Dependence | None = None,
    counts: Any = None,
    rng_key: Any = 0,
    num_warmup: int = 500,
    num_samples: int = 1000,
    num_chains: int = 4,
    progress_bar: bool = True,
    executor: Executor | None = None,
    sampler: str = "auto",
    target_accept_prob: float | None = None,
    max_tree_depth: int | None = None,
    dense_mass: bool | None = None,
    init_strategy: Callable[..., Any] | None = None,
    dims: Mapping[str, Iterable[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Fit:
    """Sample the posterior prior(θ) · exp(−eta · Σ lossᵢ(θ)).

    The loss of a row is its loss or score factor, or minus its log likelihood. Ctrl-C during the
    final draws returns those already made, with a notice.

    Parameters
    ----------
    model
        A NumPyro model whose latent sites are continuous.
    *model_args
        Its arguments. Arrays and lists reach it as NumPy copies, and so do series and frames,
        which keep pandas's methods.
    eta
        Required. A positive number, or a selector: `SafeBayes`, `Sandwich`, `InformationMatching`,
        `Coverage` or `Coarsened`.
    model_kwargs
        The model's keyword arguments.
    data_sites
        All the sites that eta tempers. By default they are the observed sample sites and the loss
        and score factors.
    dependence
        `Clusters`, `Serial` or `Pairs`. By default rows are independent, or serial under `scan`,
        and one field or network brings its own dependence.
    counts
        How many independent copies each row stands for, as in a frequency table.
    rng_key
        An integer or a JAX key. The same key gives the same draws.
    num_warmup
        The most steps of adaptation for NUTS.
    num_samples
        Draws per chain.
    num_chains
        Chains, which run in parallel threads.
    progress_bar
        Whether to show progress.
    executor
        A `concurrent.futures` executor that runs chains, grid points, shuffles and bootstrap
        replicates in place of local threads.
    sampler
        With "auto", a nearly normal posterior is sampled by Metropolis with independent proposals,
        which is many times faster, and any other by NUTS. "nuts" always runs NUTS, and so does
        setting any of the next three options.
    target_accept_prob
        NUTS's target acceptance rate. By default it is 0.8, and warm-up raises it to 0.95 and then
        0.99 if it keeps meeting divergences.
    max_tree_depth
        NUTS takes at most 2 to this power leapfrog steps per draw. By default it is 10.
    dense_mass
        Whether whitening removes correlations as well as scales. By default it does, for up to 400
        parameters, and for up to 2,000 if an array of the data is as large as the dense matrix.
    init_strategy
        One of NumPyro's `init_to_*` functions. The search for a mode starts there.
    dims
        Names for the axes of sites, for `to_arviz`. By default plates name them.
    coords
        Labels along named axes, for `to_arviz`.

    Examples
    --------
    >>> import genbayes as gb, numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     theta = numpyro.sample("theta", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(theta, 1), obs=y)
    >>> posterior = gb.fit(model, [1, 2, 3], eta=0.5, progress_bar=False)
    >>> f"{posterior.get_samples()['theta'].mean():.1f}"
    '1.2'
    """
    selector = as_selector(eta)
    check_count("num_warmup", num_warmup, 0)
    check_count("num_samples", num_samples, 1)
    check_count("num_chains", num_chains, 1, 1024)
    seed = seed_of(rng_key)
    starting, choosing, sampling = np.random.default_rng(seed).spawn(3)
    given = Request(model, model_args, model_kwargs, data_sites, dependence, counts, init_strategy)
    options = SamplerOptions(sampler, target_accept_prob, max_tree_depth, dense_mass)
    make_engine = partial(engine_for, Workers(executor, progress_bar), options)
    problem = problem_of(given, starting, make_engine, num_chains, num_samples)
    target = problem.target
    axes = axis_names(target, dims or {}, coords or {})
    labels = axis_labels(axes, coords or {})
    choice = selector._choose(problem, choosing)
    weighting, notices = problem.at(choice.eta, choice.adjustment), list(choice.notices)
    try:
        draws = problem.engine.sample(
            weighting,
            sampling,
            num_samples=num_samples,
            num_warmup=num_warmup,
            num_chains=num_chains,
            near=choice.near,
            label="Sampling",
        )
    except Interrupted as stop:
        if stop.made is None:
            raise
        draws = stop.made
        notices.append(
            f"Sampling was interrupted after {draws.z.shape[1]} of {num_samples} draws, in "
            f"{len(draws.z)} of {num_chains} chains. Fit again for the rest."
        )

    notices += problem.engine.notices(weighting, draws)
    notices += selector._review(problem, choice, draws.flat)
    values = target.constrain(draws.flat)
    record = Record(
        model=getattr(model, "__name__", type(model).__name__),
        kind=target.kind,
        rows=str(problem.design),
        rate=repr(selector),
        selector=type(selector),
        engine=draws.engine,
        eta=float(choice.eta),
        seed=seed,
        parameters=[latent.name for latent in target.latents],
        samples={name: x.reshape(*draws.z.shape[:2], *x.shape[1:]) for name, x in values.items()},
        statistics=draws.statistics,
        selection=choice.evidence,
        notices=notices,
        dims=axes,
        coords=labels,
    )
    # The fit outlives the executor, so whatever it computes later runs here.
    problem = replace(problem, engine=replace(problem.engine, workers=Workers(None, progress_bar)))
    return Fit(Findings(record, Posterior(problem, record.eta, weighting, draws)))
