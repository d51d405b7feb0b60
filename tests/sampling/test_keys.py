import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from genbayes._sampling.nuts.keys import key_at
from genbayes._sampling.seeds import seed_of


@pytest.mark.usefixtures("float64")
def test_keys_are_the_published_outputs_of_splitmix64():
    keys = jax.vmap(lambda i: jax.random.key_data(key_at(jnp.array(1234567), i)))(jnp.arange(3))
    outputs = np.asarray(keys).view(np.uint64).ravel().tolist()
    assert outputs == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.usefixtures("float64")
def test_steps_and_their_split_keys_give_independent_normals():
    def normals(step):
        keys = jax.random.split(key_at(jnp.array(0), step), 3)
        return jax.vmap(lambda key: jax.random.normal(key, (3,)))(keys).ravel()

    draws = np.asarray(jax.jit(jax.vmap(normals))(jnp.arange(10_000)))
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-4
    correlations = np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(18)
    assert abs(correlations).max() < 4.5 / 100


def test_an_integer_and_its_jax_key_are_one_seed():
    assert seed_of(7) == seed_of(jax.random.key(7)) == seed_of(jax.random.PRNGKey(7)) == 7
    with pytest.raises(ValueError, match="rng_key"):
        seed_of(0.5)
