"""The steps that every verb takes from a user's model to a checked `Problem`."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpyro.infer import init_to_sample

from genbayes._compiling.indexing import check_ranges
from genbayes._dependence import Dependence, design_of
from genbayes._estimation.problem import Problem, check_count
from genbayes._model.building import build_target
from genbayes._model.inputs.arguments import check_indexes
from genbayes._model.inversion import strategy_points
from genbayes._model.predicting.simulation import random_keys
from genbayes._model.refusals import check_gradients, usable_starts
from genbayes._model.sites import Call
from genbayes._model.target import Target, check_stored
from genbayes._sampling.nuts.engine import MAX_DENSE_MASS, Sampler
from genbayes._sampling.nuts.kernel import Nuts
from genbayes._sampling.search.guesses import find_guesses
from genbayes._sampling.workers import Workers

MAX_PARAMETERS = 250_000
_TRIES = 100


def _check_size(target: Target, num_draws: int, dense_mass: bool | None) -> None:
    """Refuse what would not fit in memory, while nothing has yet been computed."""
    if target.size > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {target.size:,} parameters, past the limit of {MAX_PARAMETERS:,}. Sum "
            "out any latent variable per row, or run gb.tempered(model, eta) under SVI."
        )
    if dense_mass and target.size > MAX_DENSE_MASS:
        raise ValueError(
            f"dense_mass=True has a limit of {MAX_DENSE_MASS:,} parameters, and the model has "
            f"{target.size:,}. Leave it out."
        )
    data = {site.name for site in target.sites}
    sizes = {name: prod(axes.shape) for name, axes in target.axes.items() if name not in data}
    check_stored(num_draws, sizes, "Lower num_samples, or do not record that site.")


def _prior_draws(target: Target, rng: np.random.Generator) -> np.ndarray:
    return strategy_points(target, init_to_sample, random_keys(rng, _TRIES))


def prepare(
    model: Callable[..., Any],
    model_args: tuple[Any, ...],
    rng: np.random.Generator,
    *,
    model_kwargs: Mapping[str, Any] | None,
    data_sites: Any,
    dependence: Dependence | None,
    counts: Any,
    init_strategy: Callable[..., Any] | None,
    num_draws: int,
    num_starts: int = 4,
    progress_bar: bool = False,
    executor: Executor | None = None,
    target_accept_prob: float | None = None,
    max_tree_depth: int = 10,
    dense_mass: bool | None = None,
) -> Problem:
    check_count("max_tree_depth", max_tree_depth, 1, 20)
    if not (target_accept_prob is None or 0 < target_accept_prob < 1):
        raise ValueError(f"target_accept_prob must lie between 0 and 1, not {target_accept_prob}.")
    if dense_mass not in (None, True, False):
        raise ValueError(f"dense_mass must be None, True or False, not {dense_mass!r}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}.")
    check_indexes(model_args, model_kwargs, counts, getattr(dependence, "__dict__", None))

    target = build_target(Call.of(model, model_args, model_kwargs, data_sites))
    _check_size(target, num_draws, dense_mass)
    candidates = rng.uniform(-2, 2, (_TRIES, target.size))
    nuts, workers = Nuts(target, max_tree_depth), Workers(executor, progress_bar)
    sampler = Sampler(nuts, workers, candidates, target_accept_prob, dense_mass)
    if num_draws and executor is None:
        sampler.compile_ahead()
    # Large covariates can overflow at all of these points, so the later ones close in on 0.
    candidates *= np.minimum(1, np.geomspace(1e4, 1e-16, _TRIES))[:, None]
    probes = candidates[::10]
    if init_strategy is not None:
        candidates = strategy_points(target, init_strategy, random_keys(rng, _TRIES))
    check_ranges(target.traced, candidates[0])
    fallback = partial(_prior_draws, target, rng) if init_strategy is None else tuple
    starts = usable_starts(target, candidates, num_starts, fallback)
    design = design_of(target, dependence, counts, starts[0])
    guesses = find_guesses(target, design.counts, starts[0]) if init_strategy is None else ()
    check_gradients(target, np.vstack([starts, *guesses, probes]))
    return Problem(replace(sampler, starts=starts, guesses=guesses), design)
