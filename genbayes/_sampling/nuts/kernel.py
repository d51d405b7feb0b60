"""One chain of NumPyro's NUTS in whitened coordinates, compiled once for all posteriors."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc import hmc
from numpyro.infer.hmc_util import dual_averaging
from numpyro.infer.util import ParamInfo

from genbayes._compiling.program import Program
from genbayes._compiling.totals import total_loss
from genbayes._model.target import FREE_ADJUSTMENT_SIZE, CurvatureAdjustment, Target, Weighting
from genbayes._sampling.nuts.keys import key_at
from genbayes._sampling.search.whitening import unwhiten
from genbayes._sampling.workers import current_channel

STATISTICS = ("potential_energy", "energy", "accept_prob", "num_steps", "diverging")
_SECONDS_PER_CALL = 0.25


# The packed state, a row for each step taken, and the counts of steps and of leapfrogs.
Carry = tuple[jax.Array, jax.Array, jax.Array]


class Chain(NamedTuple):
    z: np.ndarray
    step_size: float


class ChainTask(NamedTuple):
    """A stretch of a chain to run. It moves in u, where z = chain.z + scale · u.

    With a `target_accept_prob`, it tunes its step size as it goes.
    """

    chain: Chain
    cov_root: np.ndarray
    steps: int
    seed: int
    target_accept_prob: float | None = None

    @property
    def region(self) -> np.ndarray:
        """The start, and two points three sds from it in every whitened coordinate."""
        size = len(self.chain.z)
        signs = np.stack([np.zeros(size), np.ones(size), np.sign(np.cos(np.arange(size) ** 2))])
        return self.chain.z + unwhiten(self.cov_root, 3 * signs)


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
    posterior: tuple[Any, CurvatureAdjustment | None, Any, Any]
    state: Any
    controls: Any


def _steps_per_call(size: int) -> int:
    """The most steps whose results one call holds, in a buffer of bounded size."""
    return min(256, 1 + 2**20 // size)


def joined(paths: Sequence[ChainDraws]) -> ChainDraws:
    """Legs that follow one another at one scale, as a single path."""
    origins = np.cumsum([0 * paths[0].u[0], *(path.u[-1] for path in paths[:-1])], axis=0)
    return ChainDraws(
        paths[-1].end,
        np.concatenate([path.z for path in paths]),
        np.concatenate([origin + path.u for origin, path in zip(origins, paths, strict=True)]),
        np.concatenate([path.gradient for path in paths]),
        {name: np.concatenate([path.statistics[name] for path in paths]) for name in STATISTICS},
    )


def _advance(program: Program, max_tree_depth: int, inputs: _Inputs, budget: jax.Array) -> Carry:
    """Take steps until `stop`, or until the leapfrog budget is spent.

    Values travel in a few flat arrays, because XLA compiles one kernel for each array.
    """
    data, (prepared, adjustment, origin, cov_root), state, (seed, first, stop) = inputs
    size = len(origin)

    def potential(u: jax.Array) -> jax.Array:
        z = origin + unwhiten(cov_root, u)
        loss = total_loss(program, data, prepared, z if adjustment is None else adjustment(z))
        return loss - program.call(data, "log_prior", z)

    # Traced once, though the first step and the leapfrog both use it.
    potential = jax.jit(potential)
    init_kernel, sample_kernel = hmc(potential)
    _, update_step_size = dual_averaging()

    def step(carry: Carry) -> Carry:
        state, rows, counts = carry
        u, gradient, rest = jnp.split(state, [size, 2 * size])
        energy, target_accept_prob, *tuning = rest
        start = init_kernel(
            ParamInfo(u, energy, gradient),
            num_warmup=0,
            step_size=jnp.exp(tuning[0]),
            adapt_step_size=False,
            adapt_mass_matrix=False,
            trajectory_length=None,
            max_tree_depth=max_tree_depth,
            rng_key=key_at(seed, counts[0]),
        )
        new = sample_kernel(start)
        tuned = update_step_size(target_accept_prob - new.accept_prob, tuning)
        scalars: Any = map(partial(jnp.where, target_accept_prob > 0), tuned, tuning)
        head = [new.z, new.z_grad]
        state = jnp.hstack([*head, new.potential_energy, target_accept_prob, *scalars])
        row = jnp.hstack([*head, *(getattr(new, name).astype(float) for name in STATISTICS)])
        rows = lax.dynamic_update_index_in_dim(rows, row, counts[0] - first, 0)
        return state, rows, counts + jnp.stack([1, new.num_steps])

    def with_gradient(state: jax.Array) -> jax.Array:
        energy, gradient = jax.value_and_grad(potential)(state[:size])
        return jnp.hstack([state[:size], gradient, energy, state[2 * size + 1 :]])

    # Later calls keep the carried energy, whose rounding does not depend on where calls end.
    state = lax.cond(first == 0, with_gradient, lambda state: state, state)
    rows = jnp.zeros((_steps_per_call(size), 2 * size + len(STATISTICS)))
    carry = state, rows, jnp.stack([first, 0])
    return lax.while_loop(lambda c: (c[2][0] < stop) & (c[2][1] < budget), step, carry)


def _advance_batch(
    program: Program, max_tree_depth: int, lanes: list[_Inputs], shared: Any, budget: jax.Array
) -> Carry:
    """`_advance` for each lane. Data that they share turn matrix–vector products into one."""

    def advance(lane: _Inputs) -> Carry:
        return _advance(program, max_tree_depth, lane._replace(data=shared or lane.data), budget)

    return jax.vmap(advance)(jax.tree.map(lambda *parts: jnp.stack(parts), *lanes))


@dataclass(frozen=True)
class Kernel:
    max_tree_depth: int
    _leapfrogs_per_call: dict[Hashable, int] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.max_tree_depth,)

    def run(self, target: Target, weighting: Weighting, task: ChainTask) -> ChainDraws:
        """Run a leg, as a task of `Workers`, in calls short enough for its bar and for Ctrl-C."""
        channel = current_channel.get()
        assert channel is not None
        size, adjustment = len(task.chain.z), weighting.adjustment
        if adjustment is None and size <= FREE_ADJUSTMENT_SIZE:
            adjustment = CurvatureAdjustment(np.zeros(size), np.eye(size))
        region = adjustment(task.region) if adjustment else task.region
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
        while done < task.steps or not parts:
            controls = np.array([task.seed, done, min(task.steps, done + _steps_per_call(size))])
            state, rows, (reached, _) = call(_Inputs(traced.data, posterior, state, controls))
            parts.append(rows[: reached - done].copy())
            channel.report(int(reached - done), partial(_path, task, parts, state))
            done = reached
        return _path(task, parts, state)

    def _call(self, kind: Any, function: Callable[..., Carry], *arguments: Any) -> list[np.ndarray]:
        """Call a compiled function with a budget of leapfrogs, and learn how many fit a call."""
        compiled = kind[0].compiled(function, self.max_tree_depth)
        began, budget = time.perf_counter(), self._leapfrogs_per_call.get(kind, 8)
        state, rows, counts = map(np.asarray, compiled(*arguments, budget))
        pace = counts[..., 1].max() / (time.perf_counter() - began)
        self._leapfrogs_per_call[kind] = max(1, int(pace * _SECONDS_PER_CALL))
        return [state, rows, counts]

    def _call_batch(self, kind: Any, lanes: list[_Inputs], width: int) -> list[Any]:
        padded, shared = (lanes * width)[:width], lanes[0].data
        if all(lane.data is shared for lane in lanes):
            padded = [lane._replace(data=[]) for lane in padded]
        else:
            shared = []
        results = self._call(kind, _advance_batch, padded, shared)
        return list(zip(*results, strict=True))[: len(lanes)]


def _path(task: ChainTask, parts: list[np.ndarray], state: np.ndarray) -> ChainDraws:
    size = len(task.chain.z)
    u, gradient, statistics = np.split(np.concatenate(parts), [size, 2 * size], axis=1)
    z = task.chain.z + unwhiten(task.cov_root, u)
    averaged_log_step = state[-4]
    end = Chain(z[-1] if len(z) else task.chain.z, float(np.exp(averaged_log_step)))
    return ChainDraws(end, z, u, gradient, dict(zip(STATISTICS, statistics.T, strict=True)))
