"""One chain of NUTS in whitened coordinates, compiled once for all posteriors."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc_util import dual_averaging

from genbayes._compiling.program import Program
from genbayes._compiling.totals import total_loss
from genbayes._model.target import Target
from genbayes._model.weighting.adjustments import (
    FREE_ADJUSTMENT_SIZE,
    Adjustment,
    CurvatureAdjustment,
)
from genbayes._model.weighting.objective import Weighting
from genbayes._sampling.nuts.trajectory import nuts_step
from genbayes._sampling.nuts.uniforms import word
from genbayes._sampling.search.whitening import far_points, unwhiten
from genbayes._sampling.workers import current_channel

STATISTICS = ("potential_energy", "energy", "accept_prob", "num_steps", "diverging")
# Ctrl-C waits for a call to end, and a call this long still dwarfs its overhead.
_SECONDS_PER_CALL = 0.25
# The first call's budget of leapfrog steps is small, because their cost is not yet known.
_FIRST_BUDGET = 8


# The packed state, a row for each step taken, and the counts of steps and of leapfrogs.
Carry = tuple[jax.Array, jax.Array, jax.Array]


class Chain(NamedTuple):
    z: np.ndarray
    step_size: float


class ChainTask(NamedTuple):
    """A stretch of a chain to run. It moves in u, where z = chain.z + cov_root · u.

    With a `target_accept_prob`, it tunes its step size as it goes.
    """

    chain: Chain
    cov_root: np.ndarray
    steps: int
    seed: int
    target_accept_prob: float | None = None


class ChainDraws(NamedTuple):
    """What a `ChainTask` produced. `u` and `gradient` are in its whitened coordinates."""

    end: Chain
    z: np.ndarray
    u: np.ndarray
    gradient: np.ndarray
    statistics: dict[str, np.ndarray]


class _Inputs(NamedTuple):
    """The arguments of one call of `_advance`."""

    data: list[Any]
    posterior: tuple[Any, Adjustment | None, Any, Any]
    state: Any
    schedule: Any


def _steps_per_call(size: int) -> int:
    """The most steps whose results one call holds, in a buffer of bounded size."""
    return min(256, 1 + 2**20 // size)


def joined(made: Sequence[ChainDraws]) -> ChainDraws:
    """Successive draws of one chain that share a `cov_root`, joined end to end."""
    origins = np.cumsum([0 * made[0].u[0], *(draws.u[-1] for draws in made[:-1])], axis=0)
    return ChainDraws(
        made[-1].end,
        np.concatenate([draws.z for draws in made]),
        np.concatenate([origin + draws.u for origin, draws in zip(origins, made, strict=True)]),
        np.concatenate([draws.gradient for draws in made]),
        {name: np.concatenate([draws.statistics[name] for draws in made]) for name in STATISTICS},
    )


def _advance(program: Program, max_tree_depth: int, inputs: _Inputs, budget: jax.Array) -> Carry:
    """Take steps until `stop`, or until the leapfrog budget is spent.

    Values travel in a few flat arrays, because XLA compiles one kernel for each array.
    """
    data, (prepared, adjustment, origin, cov_root), state, (seed, first, stop) = inputs
    size = len(origin)

    def potential(u: jax.Array) -> jax.Array:
        z = origin + unwhiten(cov_root, u)
        seen, penalty = (z, 0) if adjustment is None else (adjustment(z), adjustment.penalty(z)[0])
        return (
            total_loss(program, data, prepared, seen) + penalty - program.call(data, "log_prior", z)
        )

    _, update_step_size = dual_averaging()

    def step(carry: Carry) -> Carry:
        state, rows, (index, leapfrogs) = carry
        u, gradient, rest = jnp.split(state, [size, 2 * size])
        value, target_accept_prob, *tuning = rest
        # Step 0 only finds the first gradient, so that the model's code is compiled once.
        step_size = jnp.where(index > 0, jnp.exp(tuning[0]), 0)
        at, is_tuned = (u, gradient, value), (index > 0) & (target_accept_prob > 0)
        new = nuts_step(potential, max_tree_depth, at, step_size, word(seed, index))
        tuned = update_step_size(target_accept_prob - new.accept_prob, tuning)
        tuning = [jnp.where(is_tuned, *pair) for pair in zip(tuned, tuning, strict=True)]
        head = [new.point.u, new.point.gradient, new.point.potential]
        state = jnp.hstack([*head, target_accept_prob, *tuning])
        row = jnp.hstack([*head, new.point.energy, new.accept_prob, new.num_steps, new.diverging])
        rows = lax.dynamic_update_index_in_dim(rows, row, index - first, 0)
        return state, rows, jnp.stack([index + 1, leapfrogs + new.num_steps.astype(int)])

    rows = jnp.zeros((_steps_per_call(size), 2 * size + len(STATISTICS)))
    carry = state, rows, jnp.stack([first, 0])
    return lax.while_loop(lambda c: (c[2][0] < stop) & (c[2][1] < budget), step, carry)


def _advance_batch(
    program: Program, max_tree_depth: int, calls: list[_Inputs], shared: Any, budget: jax.Array
) -> Carry:
    """`_advance` for several calls at once. Shared data turn their products into one."""

    def advance(one: _Inputs) -> Carry:
        return _advance(program, max_tree_depth, one._replace(data=shared or one.data), budget)

    return jax.vmap(advance)(jax.tree.map(lambda *parts: jnp.stack(parts), *calls))


@dataclass(frozen=True)
class Kernel:
    max_tree_depth: int
    _leapfrogs_per_call: dict[Hashable, int] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.max_tree_depth,)

    def run(self, target: Target, weighting: Weighting, task: ChainTask) -> ChainDraws:
        """The task's draws, made in calls short enough for a progress bar and for Ctrl-C."""
        channel = current_channel.get()
        assert channel is not None
        size, adjustment = len(task.chain.z), weighting.adjustment
        if adjustment is None and size <= FREE_ADJUSTMENT_SIZE:
            adjustment = CurvatureAdjustment(np.zeros(size), np.eye(size))
        region = far_points(task.chain.z, task.cov_root)
        region = adjustment(region) if adjustment else region
        traced, prepared = target.fastest_total(weighting.weights, region)
        posterior = prepared, adjustment, task.chain.z, task.cov_root
        log_step = np.log(task.chain.step_size)
        tuning = [log_step, log_step, 0, 0, log_step]
        state = np.hstack([np.zeros(2 * size + 1), task.target_accept_prob or 0, tuning])
        # Calls of one kind run the same compiled code.
        kind = traced.program, jax.tree.structure(posterior)
        call: Callable[[_Inputs], Any] = partial(self._call, kind, _advance)
        if channel.lockstep:
            call = partial(channel.lockstep.call, kind, self._call_batch)
        parts: list[np.ndarray] = []
        done = 0
        # The steps are numbered from 1. Step 0 finds the first gradient, and is no draw.
        while done <= task.steps:
            stop = min(task.steps + 1, done + _steps_per_call(size))
            schedule = np.array([task.seed, done, stop])
            state, rows, (reached, _) = call(_Inputs(traced.data, posterior, state, schedule))
            parts.append(rows[0 if done else 1 : reached - done].copy())
            channel.report(len(parts[-1]), partial(_draws_of, task, parts, state))
            done = reached
        return _draws_of(task, parts, state)

    def _call(self, kind: Any, function: Callable[..., Carry], *arguments: Any) -> list[np.ndarray]:
        """Call a compiled function with a budget of leapfrogs, and learn how many fit a call."""
        compiled = kind[0].compiled(function, self.max_tree_depth)
        began, budget = time.perf_counter(), self._leapfrogs_per_call.get(kind, _FIRST_BUDGET)
        state, rows, counts = map(np.asarray, compiled(*arguments, budget))
        pace = counts[..., 1].max() / (time.perf_counter() - began)
        self._leapfrogs_per_call[kind] = max(1, int(pace * _SECONDS_PER_CALL))
        return [state, rows, counts]

    def _call_batch(self, kind: Any, calls: list[_Inputs], width: int) -> list[Any]:
        """One result for each call, from a batch that is padded to the compiled `width`."""
        shared = calls[0].data if all(one.data is calls[0].data for one in calls) else []
        padded = [one._replace(data=[]) if shared else one for one in (calls * width)[:width]]
        results = self._call(kind, _advance_batch, padded, shared)
        return list(zip(*results, strict=True))[: len(calls)]


def _draws_of(task: ChainTask, parts: list[np.ndarray], state: np.ndarray) -> ChainDraws:
    size = len(task.chain.z)
    u, gradient, statistics = np.split(np.concatenate(parts), [size, 2 * size], axis=1)
    z = task.chain.z + unwhiten(task.cov_root, u)
    averaged_log_step = state[-4]
    end = Chain(z[-1] if len(z) else task.chain.z, float(np.exp(averaged_log_step)))
    return ChainDraws(end, z, u, gradient, dict(zip(STATISTICS, statistics.T, strict=True)))
