import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax import lax
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

import genbayes as gb
from genbayes._compiling.indexing import check_ranges
from tests.models import TOY_DATA, fit, target_of

pytestmark = pytest.mark.slow

FROM_ONE = np.array([1, 2, 3])
WITH_A_GAP = pd.Categorical(["a", None, "b"]).codes
OVERRUN = "index 3 is out of bounds for axis 0 with size 3"


def by_group(look_up):
    def model(group, y=TOY_DATA):
        effects = numpyro.sample("effects", dist.Normal().expand([3]))
        gb.loss_factor("y", gb.losses.Squared(), look_up(effects, group), obs=y)

    return model


def in_a_while_loop(effects, group):
    def step(carry):
        return carry[0] + 1, carry[1] + lax.stop_gradient(effects)[jnp.asarray(group)[carry[0]]]

    return effects + lax.while_loop(lambda carry: carry[0] < 3, step, (0, 0.0))[1]


def counting_to(count, values):
    return values * lax.while_loop(lambda i: i < count, lambda i: i + 1, 0)


def with_a_custom_derivative(effects, group):
    look_up = jax.custom_jvp(lambda e: e[group])
    look_up.defjvps(lambda tangent, *_: tangent[group])
    return look_up(effects)


def in_a_score(effects, group):
    q = gb.Unnormalized(
        lambda x, g: -((x - effects[g]) ** 2), support=constraints.real, given=(group,)
    )
    gb.score_factor("x", gb.rules.Hyvarinen(), q, obs=TOY_DATA)
    return effects


def in_a_deterministic_site(effects, group):
    numpyro.deterministic("by_row", effects[group])
    return effects


LOOK_UPS = [
    lambda e, group: e[group],
    lambda e, group: jnp.take(e, group),
    lambda e, group: jnp.outer(e, e)[group, 0],
    lambda e, group: e * jnp.asarray(TOY_DATA)[group],
    lambda e, group: e[jnp.array([2, 0, 1])[group]],
    lambda e, group: jax.vmap(lambda g: e[g])(group),
    lambda e, group: jax.jit(lambda e, g: e[g])(e, group),
    lambda e, group: jax.checkpoint(lambda e: e[group])(e),
    lambda e, group: scan(lambda c, g: (c, e[g] + jnp.take(e, 0)), 0, group)[1],
    lambda e, group: lax.cond(e[0] < 9, lambda: e[group], lambda: e),
    lambda e, group: jnp.zeros(3).at[group].add(e),
    lambda e, group: jax.ops.segment_sum(e, group, 3),
    in_a_while_loop,
    lambda e, group: jax.vmap(lambda k: counting_to(k, e[group]))(jnp.array([1, 3])).sum(0),
    with_a_custom_derivative,
    in_a_score,
    in_a_deterministic_site,
]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_no_index_is_clamped_or_wrapped(look_up):
    def check(group):
        check_ranges(target_of(by_group(look_up), group).traced, np.array([0.3, -0.5, 0.9]))

    check(FROM_ONE - 1)
    with pytest.raises(ValueError, match=OVERRUN):
        check(FROM_ONE)
    with pytest.raises(ValueError, match="index -1 is out of bounds"):
        check(WITH_A_GAP)


def test_codes_that_the_model_makes_are_checked_in_any_width():
    model = by_group(lambda e, labels: e[pd.Categorical(labels).codes])
    with pytest.raises(ValueError, match="index -1 is out of bounds"):
        gb.estimate(model, pd.Series(["a", None, "b"]))


@pytest.mark.parametrize("look_up", [LOOK_UPS[0], lambda e, group: sum(e[g] for g in group)])
def test_every_verb_checks_indexes(look_up, verb):
    with pytest.raises(ValueError, match=OVERRUN):
        verb(by_group(look_up), FROM_ONE)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "look_up",
    [
        lambda e, group: e.at[group].get(mode="clip"),
        lambda e, group: e.at[group].get(mode="fill", fill_value=0),
        lambda e, group: jnp.take(e, -group, mode="wrap") + e[-jnp.asarray(group) % 3],
        lambda e, group: sum(e[jnp.clip(g, 0, 2)] for g in group),
        lambda e, group: lax.dynamic_slice(e, group[2:], [2]).sum(),
        lambda e, group: e[-1] + jnp.take(e, -2) + jnp.outer(e, e)[group - 1, -1],
        lambda e, group: jnp.where(group < 3, e[group], 0) + e[group - 2] * (group > 1),
        lambda e, group: scan(lambda c, t: (c, jnp.where(t > 0, e[t - 1], 0)), 0, group - 1)[1],
        lambda e, group: jnp.interp(e, TOY_DATA, TOY_DATA**2) + jnp.sort(e) + jnp.median(e),
        lambda e, group: jnp.repeat(e, jnp.array([2, 1, 0]), total_repeat_length=3),
        lambda e, group: dist.transforms.ZeroSumTransform(1).inv(e).sum(),
        lambda e, group: jnp.linalg.solve(jnp.diag(2 + e**2) + 1, e),
    ],
)
def test_an_index_that_is_literal_masked_or_clipped_is_accepted(look_up):
    target = target_of(by_group(look_up), FROM_ONE)
    assert check_ranges(target.traced, np.array([0.3, -0.5, 0.9])) is None


@pytest.mark.parametrize("new", [[2, 3, 99], [-1]])
def test_a_new_group_is_refused_and_the_advice_works(new):
    model = by_group(LOOK_UPS[0])
    result = fit(model, np.array([0, 1, 1]), eta=1)
    with pytest.raises(ValueError, match=r"out of bounds.*predict for a new group"):
        result.predict(np.array(new), None)
    # No row uses group 2, so it has its prior.
    assert result.predict(np.array([2]), None)["y"].std() == pytest.approx(1, abs=0.1)
