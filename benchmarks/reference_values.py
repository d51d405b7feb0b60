"""Estimates on public data sets beside their reference values.

Give it a folder with rats.csv, petersen.csv, grunfeld.csv, endive.csv, florentine_edges.csv,
florentine_nodes.csv, sales.csv, household.csv, newcomb.csv and sachs.csv. docs/benchmarks.md says
where each comes from.
"""

import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import statsmodels.api as sm

import genbayes as gb
from benchmarks.fields import vague
from genbayes import families, rules
from tests.models import fit, regression


def rats(data):
    numpyro.sample("y", dist.Binomial(data.n, numpyro.sample("p", dist.Beta(1, 1))), obs=data.y)


def endive(spins):
    q = families.Ising(vague("coupling"), vague("field"), families.lattice(14, 179))
    gb.score_factor("spins", rules.Pseudolikelihood(), q, obs=spins)


def marriages(ties, wealth):
    q = families.ERGM(16, edges=vague("edges"), covariates=[(vague("wealth"), wealth)])
    gb.score_factor("ties", rules.Pseudolikelihood(), q, obs=ties)


def sales(x):
    rate, dispersion = (numpyro.sample(name, dist.LogNormal()) for name in ("rate", "dispersion"))
    gb.score_factor("x", rules.Count(), families.ConwayMaxwellPoisson(rate, dispersion), obs=x)


def directions(x):
    linear = numpyro.sample("linear", dist.Normal(0, 100).expand([3]))
    numpyro.deterministic("concentration", jnp.linalg.norm(linear))
    gb.score_factor("x", rules.Hyvarinen(), families.FisherBingham(linear), obs=x)


def light(times, power):
    mean, sd = (
        numpyro.sample("mean", dist.Normal(27, 10)),
        numpyro.sample("sd", dist.LogNormal(1.5)),
    )
    gb.score_factor("times", rules.DensityPower(power), dist.Normal(mean, sd), obs=times)


def proteins(x):
    upper = np.triu_indices(x.shape[1])
    entries = numpyro.sample("entries", dist.Normal(0, 10).expand([len(upper[0])]))
    precision = jnp.zeros((x.shape[1],) * 2).at[upper].set(entries).at[upper[::-1]].set(entries)
    gb.score_factor("x", rules.Hyvarinen(), families.GaussianGraphical(0.0, precision), obs=x)


def comparisons(read):
    """Each quantity's name, our value, the reference, and how far apart they may be."""
    found = gb.estimate(rats, read("rats"))
    yield "rats: p", found.params["p"], 0.1535365, 1e-6
    yield "rats: its error", found.std_errors["p"], 0.0130472 * np.sqrt(71 / 70), 1e-6

    panel = read("petersen")
    found = gb.estimate(
        regression, sm.add_constant(panel.x), panel.y, dependence=gb.Clusters(panel.firm)
    )
    yield "Petersen: slope", found.params["beta"][1], 1.034833, 1e-6
    yield "Petersen: its error", found.std_errors["beta"][1], 0.0505957, 1e-6

    panel = read("grunfeld")
    X = sm.add_constant(panel[["value", "capital"]])
    found = gb.estimate(regression, X, panel.invest, dependence=gb.Clusters(panel.firm))
    yield "Grunfeld: slopes", found.params["beta"][1:], [0.115562, 0.230678], 1e-6
    yield "Grunfeld: their errors", found.std_errors["beta"][1:], [0.0158943, 0.0849671], 1e-6

    found = gb.estimate(endive, 2 * read("endive").sort_values(["row", "col"]).disease - 1)
    yield "endive: coupling, field", [*found.params.values()], [0.199563, -0.391255], 1e-6

    edges, ties = read("florentine_edges"), np.zeros((16, 16))
    ties[edges.source, edges.target] = ties[edges.target, edges.source] = 1
    found = gb.estimate(marriages, ties, read("florentine_nodes").wealth)
    yield "Florentine: edges, wealth", [*found.params.values()], [-2.594929, 0.010546], 1e-6

    table = read("sales")
    found = gb.estimate(sales, table.sales, counts=table.frequency)
    yield (
        "sales: rate, dispersion",
        [*found.params.values()],
        [0.974624, 0.128143],
        [0.0196, 0.0117],
    )

    for gender, reference in [("female", 96.4324), ("male", 20.2876)]:
        x = (
            read("household")
            .query(f"gender == '{gender}'")[["housing", "food", "service"]]
            .to_numpy()
        )
        found = gb.estimate(directions, x / np.linalg.norm(x, axis=1, keepdims=True))
        value, error = found.params["concentration"], found.std_errors["concentration"]
        yield f"household: concentration, {gender}", value, reference, error

    newcomb = {
        0.1: (27.599, 5.3927),
        0.25: (27.6369, 5.0356),
        0.5: (27.5223, 4.9001),
        1: (27.2946, 4.6727),
    }
    for power, reference in newcomb.items():
        found = gb.estimate(light, read("newcomb").time, power)
        yield f"Newcomb: mean, sd at power {power}", [*found.params.values()], reference, 1e-4


def print_graph(levels):
    x = np.log(levels)
    x = (x - x.mean()) / x.std()
    draws = fit(proteins, x.to_numpy(), eta=gb.Sandwich()).get_samples()["entries"]
    pairs = zip(*np.triu_indices(x.shape[1]), draws.mean(0) / draws.std(0), strict=True)
    edges = [f"{x.columns[i]}-{x.columns[j]}" for i, j, score in pairs if i < j and abs(score) > 3]
    print("Sachs: edges over 3 sds from 0:", ", ".join(edges))


if __name__ == "__main__":

    def read(name):
        return pd.read_csv(Path(sys.argv[1]) / f"{name}.csv")

    agreements = []
    for name, ours, reference, tolerance in comparisons(read):
        agreements.append(np.all(abs(np.subtract(ours, reference)) <= tolerance))
        print(f"{'ok' if agreements[-1] else 'DIFFERS'}  {name}: {np.round(ours, 7)}, {reference}")
    print_graph(read("sachs"))
    sys.exit(not all(agreements))
