"""How much water to promise, if the forecast may be somewhat wrong. Writes worst_case.png.

Each unit promised for next year earns 1, and each that the river fails to bring costs 4. These
prices are made up.

Data: the Nile's yearly flow at Aswan, in 10⁸ m³, from Cobb (1978), as shipped with statsmodels. The
years before 1899 are left out, because the level then dropped.
"""

import numpy as np
import numpyro
import numpyro.distributions as dist
from statsmodels.datasets import nile

import genbayes as gb


def river(flow=None):
    mean = numpyro.sample("mean", dist.Normal(1000, 500))
    sd = numpyro.sample("sd", dist.LogNormal(5, 1))
    numpyro.sample("flow", dist.Normal(mean, sd), obs=flow)


flow = nile.load_pandas().data.query("year >= 1899")["volume"]
fit = gb.fit(river, flow, eta=gb.Sandwich(), dependence=gb.Serial())
next_year = fit.predict()["flow"]

# At these prices the best promise is the flow that fails one year in four.
print(f"If the forecast is right, promise {gb.bayes_act(gb.losses.Pinball(0.25), next_year):.0f}.")

losses = {
    f"promise {promise}": 4 * np.maximum(promise - next_year, 0) - promise
    for promise in (550, 650, 750)
}
result = gb.worst_case(losses, radius=[0, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5])
print(result)
gb.plots.worst_case(result).savefig("worst_case.png")
