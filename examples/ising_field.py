"""The texture of a patch of trees, as one Ising field. Writes ising_field.png.

The pseudolikelihood's terms are dependent, because neighbours condition on each other. `Sandwich`
reads that from the lattice, and widens the posterior to match.

Data: the photograph china.jpg, by danielbuechele (CC BY 2.0), as shipped with scikit-learn.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from sklearn.datasets import load_sample_image

import genbayes as gb

SIDE = 48
LATTICE = gb.families.lattice(SIDE, SIDE)


def texture(spins):
    coupling = numpyro.sample("coupling", dist.Normal(0, 1))
    field = numpyro.sample("field", dist.Normal(0, 1))
    q = gb.families.Ising(coupling, field, LATTICE)
    gb.score_factor("spins", gb.rules.Pseudolikelihood(), q, obs=spins)


brightness = load_sample_image("china.jpg").mean(-1)[-SIDE:, 400 : 400 + SIDE]
observed = np.where(brightness > np.median(brightness), 1, -1).ravel()
fit = gb.fit(texture, observed, eta=gb.Sandwich())
print(fit)

means = fit.summary()["mean"]
fitted = gb.families.Ising(means["coupling"], means["field"], LATTICE)
simulated = jax.jit(fitted.sample)(jax.random.key(0))

figure, panels = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
images = {"photograph": brightness, "light or dark": observed, "simulated from the fit": simulated}
for axes, (title, image) in zip(panels, images.items(), strict=True):
    axes.imshow(np.reshape(image, (SIDE, SIDE)), cmap="gray")
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig("ising_field.png")
