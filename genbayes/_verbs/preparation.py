"""The steps that every verb takes from a user's model to a checked problem."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpyro.infer import init_to_sample

from genbayes._compiling.indexing import check_ranges
from genbayes._dependence.choices import design_of
from genbayes._dependence.design import Dependence
from genbayes._estimation.problem import Minimisation, Problem
from genbayes._model.building import build_target
from genbayes._model.call import Call
from genbayes._model.inputs.arguments import check_indexes
from genbayes._model.inversion import strategy_points
from genbayes._model.predicting.simulation import random_keys
from genbayes._model.refusals import check_gradients, usable_starts
from genbayes._model.target import Target, check_stored
from genbayes._sampling.search.guesses import find_guesses
from genbayes._sampling.search.starts import Starts

MAX_PARAMETERS = 250_000
# The number of random points that are tried before a model is refused as nowhere finite.
_TRIES = 100
# Even a single chain is preceded by this many descents, so that a second mode can show.
_FEWEST_STARTS = 4


class Request(NamedTuple):
    """The arguments that every verb takes to say what the model and its rows are."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] | None = None
    data_sites: Any = None
    dependence: Dependence | None = None
    counts: Any = None
    init_strategy: Callable[..., Any] | None = None


def _traced(request: Request, num_draws: int) -> Target:
    """The model's target, unless it would not fit in memory. Nothing has yet been computed."""
    model, args, kwargs, data_sites, dependence, counts, _ = request
    check_indexes(args, kwargs, counts, getattr(dependence, "__dict__", None))
    target = build_target(Call.of(model, args, kwargs, data_sites))
    if target.size > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {target.size:,} parameters, past the limit of {MAX_PARAMETERS:,}. Sum "
            "out any latent variable per row, or run gb.tempered(model, eta) under SVI."
        )
    data = {site.name for site in target.sites}
    sizes = {name: prod(axes.shape) for name, axes in target.axes.items() if name not in data}
    check_stored(num_draws, sizes, "Lower num_samples, or do not record that site.")
    return target


def _checked(
    target: Target, request: Request, rng: np.random.Generator, num_starts: int
) -> Minimisation:
    """Find places to start, and refuse a model that cannot be evaluated or followed from them."""

    def points_of(init: Callable[..., Any]) -> np.ndarray:
        return strategy_points(target, init, random_keys(rng, _TRIES))

    candidates = rng.uniform(-2, 2, (_TRIES, target.size))
    # Large covariates can overflow at all of these points, so the later ones close in on 0.
    candidates *= np.minimum(1, np.geomspace(1e4, 1e-16, _TRIES))[:, None]
    probes, strategy = candidates[::10], request.init_strategy
    if strategy is not None:
        candidates = points_of(strategy)
    check_ranges(target.traced, candidates[0])
    fallback = partial(points_of, init_to_sample) if strategy is None else tuple
    starts = usable_starts(target, candidates, num_starts, fallback)
    design = design_of(target, request.dependence, request.counts, starts[0])
    guesses = find_guesses(target, design.counts, starts[0]) if strategy is None else ()
    check_gradients(target, np.vstack([starts, *guesses, probes]))
    return Minimisation(Starts(target, starts, guesses), design)


def minimisation_of(request: Request, rng: np.random.Generator) -> Minimisation:
    """The checked loss of a user's model, with no engine to sample it."""
    return _checked(_traced(request, 0), request, rng, _FEWEST_STARTS)


def problem_of(
    request: Request, rng: np.random.Generator, make_engine: Any, num_chains: int, num_samples: int
) -> Problem:
    """The checked loss of a user's model, and `make_engine(starts)`, which compiles meanwhile."""
    target = _traced(request, num_chains * num_samples)
    engine = make_engine(Starts(target, np.zeros((1, target.size))))
    if engine.workers.executor is None:
        target.traced.data  # noqa: B018 - both threads need this, so prepare it first
        engine.compile_ahead()
    found = _checked(target, request, rng, max(num_chains, _FEWEST_STARTS))
    return Problem(found.starts, found.design, replace(engine, starts=found.starts))
