"""Which measurements are related once the rest are held fixed? Writes gaussian_graph.png.

Score matching fits a precision matrix without its determinant. An edge is drawn where the 99%
interval of a partial correlation excludes 0: blue if it is positive, and orange if negative.

Data: 442 patients with diabetes, from Efron, Hastie, Johnstone and Tibshirani (2004), as shipped
with scikit-learn.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import numpyro
import numpyro.distributions as dist
from sklearn.datasets import load_diabetes

import genbayes as gb

NAMES = {
    "age": "age",
    "bmi": "body mass",
    "bp": "pressure",
    "s3": "HDL",
    "s6": "glucose",
    "target": "progression",
}
FIRST, SECOND = np.triu_indices(len(NAMES), 1)


def graph_model(x):
    diagonal = numpyro.sample("diagonal", dist.LogNormal(0, 1).expand([len(NAMES)]))
    off = numpyro.sample("off_diagonal", dist.Normal(0, 1).expand([len(FIRST)]))
    numpyro.deterministic("partial", -off / jnp.sqrt(diagonal[FIRST] * diagonal[SECOND]))
    precision = jnp.diag(diagonal).at[FIRST, SECOND].set(off).at[SECOND, FIRST].set(off)
    gb.score_factor("x", gb.rules.Hyvarinen(), gb.families.GaussianGraphical(0, precision), obs=x)


data = load_diabetes(as_frame=True).frame[list(NAMES)]
fit = gb.fit(graph_model, ((data - data.mean()) / data.std()).to_numpy(), eta=gb.Sandwich())
print("Notices:", fit.notices or "none")

labels = list(NAMES.values())
graph = nx.empty_graph(labels)
for i, j, draws in zip(FIRST, SECOND, fit.get_samples()["partial"].T, strict=True):
    low, middle, high = np.quantile(draws, [0.005, 0.5, 0.995])
    if low > 0 or high < 0:
        graph.add_edge(labels[i], labels[j], partial=middle)
        print(f"{labels[i]:>10} and {labels[j]:<12} {middle:+.2f} ({low:+.2f} to {high:+.2f})")

partial = np.array([value for *_, value in graph.edges(data="partial")])
figure, axes = plt.subplots(layout="constrained")
nx.draw_circular(
    graph,
    ax=axes,
    with_labels=True,
    font_size=10,
    node_size=4000,
    node_color="0.92",
    width=20 * abs(partial),
    edge_color=np.where(partial > 0, "tab:blue", "tab:orange").tolist(),
)
axes.margins(0.05)
figure.savefig("gaussian_graph.png")
