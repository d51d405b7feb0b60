import jax
import pytest

from genbayes._sampling.seeds import seed_of


def test_an_integer_and_its_jax_key_are_one_seed():
    assert seed_of(7) == seed_of(jax.random.key(7)) == seed_of(jax.random.PRNGKey(7)) == 7
    with pytest.raises(ValueError, match="rng_key"):
        seed_of(0.5)
