"""Other samplers, each with its best ordinary settings, on a plain NumPyro model.

Each returns the draws of every latent site, shaped (chain, draw, ...).
"""

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

CHAINS, WARMUP, DRAWS = 4, 500, 1000


def configure():
    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()
    assert jax.device_count() == CHAINS, "JAX started too early for the chains to run in parallel"


def numpyro_mcmc(model, dense_mass=True, **options):
    settings = {"num_warmup": WARMUP, "num_samples": DRAWS, "num_chains": CHAINS}
    return MCMC(NUTS(model, dense_mass=dense_mass), **settings, **options, progress_bar=False)


def run_mcmc(mcmc, args, seed):
    mcmc.run(jax.random.key(seed), *args)
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def with_numpyro(model, args, seed):
    return run_mcmc(numpyro_mcmc(model), args, seed)


def _flattened(model, args, seed):
    """The number of parameters, their log density, and a function that constrains draws."""
    info = initialize_model(jax.random.key(seed), model, model_args=args)
    start, unravel = ravel_pytree(info.param_info.z)
    constrain = jax.jit(jax.vmap(jax.vmap(lambda z: info.postprocess_fn(unravel(z)))))
    return len(start), lambda z: -info.potential_fn(unravel(z)), constrain


def with_blackjax(model, args, seed):
    import blackjax

    size, log_density, constrain = _flattened(model, args, seed)

    def chain(key):
        starting, warming, sampling = jax.random.split(key, 3)
        start = jax.random.uniform(starting, (size,), minval=-2, maxval=2)
        adapt = blackjax.window_adaptation(
            blackjax.nuts, log_density, is_mass_matrix_diagonal=False
        )
        (state, settings), _ = adapt.run(warming, start, WARMUP)
        kernel = blackjax.nuts(log_density, **settings)

        def step(state, key):
            state, _ = kernel.step(key, state)
            return state, state.position

        return jax.lax.scan(step, state, jax.random.split(sampling, DRAWS))[1]

    draws = jax.pmap(chain)(jax.random.split(jax.random.key(seed), CHAINS))
    return jax.device_get(constrain(np.asarray(draws)))


def with_nutpie(model, args, seed):
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    size, log_density, constrain = _flattened(model, args, seed)
    compiled = jax.jit(jax.value_and_grad(log_density))

    def evaluate(z):
        value, gradient = compiled(z)
        return float(value), np.asarray(gradient)

    def expander(*_):
        return lambda z: {"z": np.array(z)}

    wrapped = from_pyfunc(size, lambda: evaluate, expander, [np.dtype(float)], [(size,)], ["z"])
    settings = {"draws": DRAWS, "chains": CHAINS, "seed": seed + 1, "progress_bar": False}
    trace = nutpie.sample(wrapped, **settings, adaptation="low_rank", tune=WARMUP)
    return jax.device_get(constrain(trace.posterior["z"].values))


PEERS = {"NumPyro": with_numpyro, "BlackJAX": with_blackjax, "nutpie": with_nutpie}
