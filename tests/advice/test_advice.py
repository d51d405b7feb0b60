"""Each notice and refusal names a cure, and on the same input that cure gives a result.

A case is a call, the words that it must bring about, and the changes to its arguments that those
words advise. The tests of other modules follow the advice that is not here.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer import Predictive, init_to_value
from numpyro.infer.reparam import LocScaleReparam
from scipy import sparse

import genbayes as gb
from genbayes import families, rules
from tests.advice.following import assert_cured, brief, cases, says
from tests.models import fit, prequential, toy

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 40))
COUNTS = RNG.poisson(3, 40)
GROUPS = np.arange(40) % 2
GAP = np.where(np.arange(40) == 3, np.nan, 1.0)
SQUARED, HYVARINEN = gb.losses.Squared(), rules.Hyvarinen()


# Notices.


def funnel(size, is_centred=True):
    def model():
        scale = numpyro.sample("scale", dist.HalfNormal())
        effect = numpyro.sample("effect", dist.Normal(0, scale).expand([size]))
        numpyro.sample("y", dist.Normal(effect, 3), obs=Y[:size])

    config = {} if is_centred else {"effect": LocScaleReparam(0)}
    return brief(handlers.reparam(model, config), eta=1, num_samples=2000, target_accept_prob=0.9)


def one_parameter(prior=dist.Normal(), link=lambda theta: theta, y=Y, **options):  # noqa: B008
    def model():
        numpyro.sample("y", dist.Normal(link(numpyro.sample("theta", prior))), obs=y)

    return fit(model, eta=1, **options)


def heavy_tails(degrees=1.0):
    def model():
        numpyro.sample("spare", dist.MultivariateStudentT(np.array(degrees), 0, np.eye(30)))
        toy(Y)

    return brief(model, eta=1, num_samples=500, max_tree_depth=7)


def robust(prior_sd=100.0, eta=0.5):
    def model(sds=np.full(2, prior_sd)):  # noqa: B008
        mean = numpyro.sample("mean", dist.Normal(0, sds[:1]))
        sd = numpyro.sample("sd", dist.HalfNormal(sds[1:]))
        gb.score_factor("x", rules.DensityPower(0.5), dist.Normal(mean, sd), obs=Y[:20])

    return brief(model, eta=eta)


def levels(count=2, prior_sd=10.0, verb=brief, **options):
    """Counts in levels that come one after another, so that the prior rules the first of each."""
    indicators = np.eye(count)[np.arange(40) * count // 40]

    def model(sds=np.full(count, prior_sd)):  # noqa: B008
        log_rates = numpyro.sample("log_rates", dist.Normal(0, sds))
        numpyro.sample("y", dist.Poisson(jnp.exp(indicators @ log_rates)), obs=COUNTS)

    return verb(model, **options)


def in_order(**options):
    return gb.SafeBayes([1, 0.25], shuffles=0, **options)


NOTICES = {
    "divergences in a hierarchy": (
        partial(funnel, 4),
        "diverged.*non-centred",
        {"is_centred": False},
    ),
    "BFMI in a hierarchy": (partial(funnel, 40), "BFMI.*non-centred", {"is_centred": False}),
    "other divergences": (
        partial(one_parameter, link=jnp.exp, y=Y[:2] + 1, target_accept_prob=0.6),
        "diverged.*target_accept_prob to 0.99",
        {"target_accept_prob": 0.99},
    ),
    "BFMI of heavy tails": (heavy_tails, "BFMI.*lighter priors", {"degrees": 30.0}),
    "R-hat": (
        partial(one_parameter, num_warmup=5, num_samples=20, sampler="nuts"),
        "R-hat.*Raise num_samples.*num_warmup",
        {"num_warmup": 500, "num_samples": 1000},
    ),
    "R-hat of two modes": (
        partial(one_parameter, link=jnp.square, y=Y + 4),
        "R-hat.*leave only one mode",
        {"prior": dist.HalfNormal()},
    ),
    "ESS": (partial(one_parameter, num_samples=50), "ESS.*num_samples", {"num_samples": 1000}),
    "a cut-off": (
        partial(one_parameter, link=jnp.sqrt, y=Y - 1, num_samples=200),
        "cut off.*supports leave those values out",
        {"prior": dist.HalfNormal()},
    ),
    "a plateau": (robust, "swamps.*Narrow the priors.*raise eta", {"prior_sd": 2.0}, {"eta": 2}),
    "Safe-Bayes from a noisy start": (
        partial(levels, eta=in_order(start=0)),
        "Leave out start=",
        {"eta": in_order()},
    ),
    "Safe-Bayes on a minority": (
        partial(levels, 28, eta=in_order()),
        "minority.*Narrow the priors, or fix eta",
        {"prior_sd": 1.0},
        {"eta": 1},
    ),
    "a noisy prequential total": (
        partial(levels, verb=prequential, eta=1, variant="randomized"),
        "swamped.*narrow the priors",
        {"prior_sd": 1.0},
    ),
}


@cases(NOTICES)
def test_the_advice_of_a_notice_removes_it(case):
    call, words, *cures = case
    assert says(call(), words)
    for cure in cures:
        assert not says(call(**cure), words.partition(".*")[0])


def test_extending_the_grid_of_safe_bayes_comes_to_an_end():
    # The prior mean predicts these rows better than any posterior does, at every rate.
    def notice_at(selector):
        return brief(toy, np.tile([10.0, -10], 20), eta=selector).notices[0]

    notice = notice_at(gb.SafeBayes([1, 0.5]))
    for _ in range(2):
        notice = notice_at(eval(re.search(r"Extend it: (.*)\.$", notice)[1]))
    assert re.search("levelled off.*fix eta", notice)


# Refusals of a model or of its data.


def estimated(site, **options):
    """The estimate of a model with one parameter, whose other sites come from `site`."""
    return gb.estimate(lambda: site(numpyro.sample("theta", dist.Normal(0, 10))), **options)


def line(x=X, y=Y, mask=True, weight=1.0, link=lambda t: t, loss=SQUARED, **options):
    """Most cures lead to this one model, so that it is compiled once."""

    def site(theta):
        with handlers.mask(mask=np.broadcast_to(mask, len(y))):
            gb.loss_factor("y", loss, link(theta) * x, obs=y, weight=weight * np.ones(len(y)))

    return estimated(site, **options)


def score(rule=HYVARINEN, quote=dist.Normal, y=Y, add=gb.score_factor):
    return estimated(lambda theta: add("y", rule, quote(theta), obs=y))


def unnormalised(theta):
    return gb.Unnormalized(lambda y: theta * y - y**2 / 2, support=constraints.real)


def as_likelihood(name, rule, q, obs):
    numpyro.sample(name, q, obs=obs)


def beside(extra, wrap=lambda site: site, **options):
    """A line with one more site, which is made from the slope."""

    def site(theta):
        extra(theta)
        gb.loss_factor("y", SQUARED, theta * X, obs=Y)

    return estimated(wrap(site), **options)


def in_plates(plate=None, **options):
    def site(theta):
        with numpyro.plate("a", 40, **options):
            numpyro.sample("first", dist.Normal(theta), obs=X)
        with numpyro.plate("b", 40):
            numpyro.sample("second", dist.Normal(theta), obs=Y)
        with numpyro.plate(plate, 40) if plate else handlers.scope():
            numpyro.sample("third", dist.Normal(theta), obs=X + Y)

    return estimated(site)


def with_labels(is_summed=False):
    def site(theta):
        means, shares = theta + np.array([0.0, 1]), dist.Categorical(np.full(2, 0.5))
        if is_summed:
            numpyro.sample("y", dist.MixtureSameFamily(shares, dist.Normal(means)), obs=Y)
        else:
            numpyro.sample("y", dist.Normal(means[numpyro.sample("label", shares)]), obs=Y)

    return estimated(site)


def scaled_scan(is_outside=False):
    def site(theta):
        def step(_, row):
            with handlers.scale(scale=1.0 if is_outside else row[1]):
                return 0, numpyro.sample("y", dist.Normal(theta), obs=row[0])

        with handlers.scale(scale=1.0 + GROUPS if is_outside else 1.0):
            scan(step, 0, (Y, 1.0 + GROUPS))

    return estimated(site)


def on_a_frame(frame, y=Y):
    def model(frame, y):
        beta = numpyro.sample("beta", dist.Normal().expand([2]))
        gb.loss_factor("y", SQUARED, frame @ beta, obs=y)

    return gb.estimate(model, frame, y)


def by_group(groups):
    return line(link=lambda theta: (theta * np.array([1.0, 2]))[groups])


def on_a_graph(graph):
    def quote(theta):
        return families.Ising(theta, 0.0, graph)

    return score(rules.Pseudolikelihood(), quote, np.array([(1, 1, 1, -1), (1, -1, -1, 1)] * 10))


def tied(prior=dist.LogNormal(), rule=HYVARINEN, y=(1.5,) * 40):  # noqa: B008
    def model():
        q = dist.Normal(numpyro.sample("mean", dist.Normal()), numpyro.sample("scale", prior))
        gb.score_factor("x", rule, q, obs=np.array(y))

    return brief(model, eta=1)


def collapsing(prior=dist.LogNormal()):  # noqa: B008
    x, y = np.random.default_rng(0).normal(size=(2, 2500))
    x, y = x[y > 0][:500], y[y > 0][:500]

    def model():
        a, b = numpyro.sample("ab", dist.Normal(0, 10).expand([2]))
        q = dist.Normal(a + b * x, numpyro.sample("scale", prior))
        gb.score_factor("y", rules.LogCosh(), q, obs=y)

    return brief(model, eta=1, max_tree_depth=6)


def squared(y, eta=1):
    def model():
        gb.loss_factor("y", SQUARED, numpyro.sample("theta", dist.Normal(0, 1e20)), obs=y)

    return brief(model, eta=eta)


def one_vector(eta, has_rows=False):
    def model():
        q = dist.Normal(numpyro.sample("theta", dist.Normal()))
        numpyro.sample("y", q if has_rows else q.expand([40]).to_event(1), obs=Y)

    return brief(model, eta=eta)


def moving_support(eta, least=0.0):
    def model():
        top = numpyro.sample("top", dist.Uniform(least, 10))
        numpyro.sample("y", dist.Uniform(0, top), obs=np.linspace(0.1, 2, 10))

    return brief(model, eta=eta)


def per_row_rates(is_summed=False):
    def model(y):
        rate = numpyro.sample("rate", dist.LogNormal())
        if is_summed:
            numpyro.sample("y", dist.GammaPoisson(2, rate), obs=y)
        else:
            own = numpyro.sample("own", dist.Gamma(2, rate).expand([len(y)]))
            numpyro.sample("y", dist.Poisson(own), obs=y)

    return gb.loo(brief(model, np.resize(COUNTS, 320), eta=1, max_tree_depth=5))


def compared(first=(), **second):
    def model(y=Y, discount=1.0, loss=SQUARED):
        theta = numpyro.sample("theta", dist.Normal())
        gb.loss_factor("y", loss, theta, obs=y)
        with handlers.scale(scale=np.full(40, discount)):
            numpyro.sample("old", dist.Normal(theta), obs=X)

    def one(data_sites=None, **kwargs):
        return brief(model, eta=1, model_kwargs=kwargs, data_sites=data_sites)

    return gb.compare({"a": one(**dict(first)), "b": one(**second)})


def predicted(x=X, site=None, prepare=lambda x: x):
    def model(x, y=None):
        mean = numpyro.sample("theta", dist.Normal()) * prepare(x)
        (site or partial(gb.loss_factor, "y", SQUARED))(mean, obs=y)

    return brief(model, x, Y, eta=1).predict(x[:3])


def unsampled(mean, obs, record=False):
    q = gb.Unnormalized(lambda y, m: m * y - y**2 / 2, support=constraints.real, given=(mean,))
    gb.score_factor("y", HYVARINEN, q, obs=obs)
    if record:
        numpyro.deterministic("mean", mean)


LABELS = np.array(["a", "b"])[GROUPS]
FRAME = pd.DataFrame({"x": X, "label": LABELS})
NUMBERS = FRAME.assign(label=GROUPS * 1.0)
SHUFFLED = pd.Series(Y).iloc[::-1]
PATH = np.array([(0, 1), (1, 2), (2, 3)])
ADJACENCY = np.eye(4, k=1) + np.eye(4, k=-1)
IS_KNOWN = np.isfinite(GAP)
SHORT = {"x": X[IS_KNOWN], "y": Y[IS_KNOWN]}
NEW_ROWS_ONLY = {"data_sites": ["y"]}

REFUSALS = {
    "NaN observed": (partial(line, y=Y * GAP), "Drop those rows.*mask", SHORT, {"mask": IS_KNOWN}),
    "a NaN covariate": (partial(line, x=X * GAP), "fill the gaps", {"x": np.nan_to_num(X * GAP)}),
    "a masked NaN covariate": (
        partial(line, x=X * GAP, mask=IS_KNOWN),
        "nan_to_num",
        {"x": np.nan_to_num(X * GAP)},
    ),
    "no usable start": (
        partial(line, link=lambda theta: jnp.log(theta - 1e6), y=Y + 3 * X),
        "init_to_value",
        {"init_strategy": init_to_value(values={"theta": 1e6 + 10})},
    ),
    "text observed": (partial(line, y=LABELS), "factorize", {"y": pd.factorize(LABELS)[0]}),
    "a column": (partial(line, x=X[:, None]), "squeeze", {"x": X[:, None].squeeze()}),
    "a negative weight": (partial(line, weight=X), "weight 0", {"weight": np.maximum(X, 0)}),
    "values outside the support": (
        partial(line, y=1 + GROUPS, loss=gb.losses.Logistic()),
        "Recode the data",
        {"y": GROUPS},
    ),
    "steps": (
        partial(line, y=2 * GROUPS - 1, loss=lambda act, obs: 1.0 * (act * obs < 0)),
        r"Hinge\(\) or gb.losses.Logistic",
        {"loss": gb.losses.Hinge()},
        {"loss": gb.losses.Logistic()},
    ),
    "a class": (partial(line, loss=gb.losses.Squared), "Call it", {"loss": SQUARED}),
    "NumPy on a parameter": (partial(line, link=np.sinh), "Use jax.numpy", {"link": jnp.sinh}),
    "labels as an index": (
        partial(by_group, groups=LABELS),
        "return_inverse",
        {"groups": np.unique(LABELS, return_inverse=True)[1]},
    ),
    "groups from 1": (partial(by_group, groups=GROUPS + 1), "out of bounds", {"groups": GROUPS}),
    "text in a matrix": (
        partial(on_a_frame, frame=FRAME),
        "get_dummies",
        {"frame": pd.get_dummies(FRAME, drop_first=True)},
    ),
    "two indexes": (
        partial(on_a_frame, NUMBERS, y=SHUFFLED),
        "reindex, or pass .to_numpy",
        {"y": SHUFFLED.reindex(NUMBERS.index)},
        {"y": SHUFFLED.to_numpy()},
    ),
    "a param": (
        partial(beside, lambda theta: numpyro.param("p", 1.0)),
        "substitute",
        {"wrap": lambda site: handlers.substitute(site, {"p": 1.0})},
    ),
    "a bare factor": (
        partial(beside, lambda theta: numpyro.factor("f", -(theta**2))),
        "data_sites",
        NEW_ROWS_ONLY,
    ),
    "an observed parameter": (
        partial(beside, lambda theta: numpyro.sample("f", dist.Normal(), obs=theta)),
        "data_sites",
        NEW_ROWS_ONLY,
    ),
    "a site in no plate": (in_plates, "Put it in the plate", {"plate": "c"}),
    "a subsample": (
        partial(in_plates, "c", subsample_size=10),
        "Remove subsample_size",
        {"subsample_size": None},
    ),
    "a discrete latent": (with_labels, "MixtureSameFamily", {"is_summed": True}),
    "a scale in a scan": (scaled_scan, "put it round the scan", {"is_outside": True}),
    "a rule as a loss": (partial(score, add=gb.loss_factor), "score_", {"add": gb.score_factor}),
    "no normaliser for a likelihood": (
        partial(score, quote=unnormalised, add=as_likelihood),
        "score_factor.*Hyvarinen",
        {"add": gb.score_factor},
    ),
    "no normaliser for a rule": (
        partial(score, rule=rules.Log(), quote=unnormalised),
        "Use rules.Hyvarinen",
        {"rule": HYVARINEN},
    ),
    "a kink": (
        partial(score, quote=dist.Laplace),
        r"rules.Log\(\), rules.CRPS\(\) or rules.DensityPower",
        *({"rule": rule} for rule in (rules.Log(), rules.CRPS(), rules.DensityPower(0.5))),
    ),
    "derivatives of counts": (
        partial(score, quote=lambda theta: dist.Poisson(jnp.exp(theta)), y=COUNTS),
        r"Use rules.Count\(\) or rules.Log",
        {"rule": rules.Count()},
        {"rule": rules.Log()},
    ),
    "a moving boundary": (
        partial(score, quote=lambda theta: dist.TruncatedNormal(theta, low=theta - 9)),
        r"Fix the boundary, or use rules.Log\(\) or rules.CRPS",
        {"quote": lambda theta: dist.TruncatedNormal(theta, low=-9.0)},
        {"rule": rules.Log()},
        {"rule": rules.CRPS()},
    ),
    "a dense adjacency matrix": (
        partial(on_a_graph, graph=ADJACENCY),
        "csr_array",
        {"graph": sparse.csr_array(ADJACENCY)},
    ),
    "edges twice": (
        partial(on_a_graph, graph=np.vstack([PATH, PATH[:, ::-1]])),
        "each edge once",
        {"graph": PATH},
    ),
    "an improper posterior": (
        tied,
        "Bound the scale away from 0.*add rows.*bounded below",
        {"prior": dist.Uniform(0.1, 10)},
        {"y": (1.5,) * 40 + tuple(Y)},
        {"rule": rules.CRPS()},
    ),
    "a scale that collapses": (
        collapsing,
        "(?i)(rounding|improper).*bound the scale away from 0",
        {"prior": dist.Uniform(0.5, 10)},
    ),
    "a far response": (partial(squared, y=1e15 + Y), "rounding.*Centre", {"y": (1e15 + Y) - 1e15}),
    "large units": (
        partial(squared, y=1e10 * Y),
        "rounding.*lower eta",
        {"eta": 1e-20},
        {"eta": gb.Sandwich()},
    ),
    "Safe-Bayes on one row": (
        partial(one_vector, eta=in_order()),
        "plate of rows, or fix eta",
        {"has_rows": True},
        {"eta": 1},
    ),
    "Safe-Bayes past the rows": (
        partial(brief, toy, Y, eta=in_order(start=40)),
        "smaller start=, or fix eta",
        {"eta": in_order(start=10)},
        {"eta": 1},
    ),
    "Safe-Bayes on infinite losses": (
        partial(moving_support, eta=in_order()),
        "cannot compare.*Narrow the priors, or fix eta",
        {"least": 2.0},
        {"eta": 1},
    ),
    "prequential past the rows": (
        partial(prequential, toy, Y, eta=1, start=40),
        r"smaller start=\.$",
        {"start": 10},
    ),
    "prequential after Sandwich": (
        partial(prequential, toy, Y, eta=gb.Sandwich()),
        r"a number, gb.SafeBayes\(\) or gb.InformationMatching",
        *({"eta": eta} for eta in (1, gb.SafeBayes(), gb.InformationMatching())),
    ),
    "loo on few draws": (
        lambda num_samples=20: gb.loo(brief(toy, Y, eta=1, num_samples=num_samples)),
        "Raise num_samples",
        {"num_samples": 100},
    ),
    "loo with a latent for each row": (per_row_rates, "negative binomial", {"is_summed": True}),
    "other losses": (partial(compared, loss=gb.losses.Absolute()), "one loss", {"loss": SQUARED}),
    "other observations": (partial(compared, y=Y[::-1]), "same rows", {"y": Y}),
    "other discounts": (
        partial(compared, discount=0.5),
        "Give both the same.*out of data_sites",
        {"first": {"discount": 0.5}},
        {"first": NEW_ROWS_ONLY, **NEW_ROWS_ONLY},
    ),
    "a prediction that reads other rows": (
        partial(predicted, prepare=lambda x: x - x.mean()),
        "Do that before the fit",
        {"x": X - X.mean(), "prepare": lambda x: x},
    ),
    "nothing to predict": (
        partial(predicted, site=unsampled),
        "numpyro.deterministic",
        {"site": partial(unsampled, record=True)},
    ),
}


@cases(REFUSALS)
def test_the_advice_of_a_refusal_gives_a_result(case):
    assert_cured(*case)


def test_the_advice_for_a_loaded_fit_works(tmp_path):
    brief(toy, Y, eta=1, rng_key=7).save(tmp_path / "fit.nc")
    loaded = gb.load(tmp_path / "fit.nc")
    with pytest.raises(ValueError, match=r"Predictive.*rng_key=7"):
        gb.loo(loaded)
    draws = loaded.get_samples()
    assert Predictive(toy, draws)(jax.random.key(0), None)["y"].shape == (100,)
    again = brief(toy, Y, eta=1, rng_key=7)
    np.testing.assert_array_equal(again.get_samples()["theta"], draws["theta"])
    assert np.isfinite(gb.loo(again).loss)
