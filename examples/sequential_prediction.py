"""Quote the next outcome from a short past, by letting each candidate outcome join the fit."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import genbayes as gb

# After five quiet weeks the fitted Poisson rate is 0, so the plug-in quote rules out any failure.
failures = [0, 0, 0, 0, 0]
quote = gb.sequential_quote(lambda log_rate: dist.Poisson(jnp.exp(log_rate)), failures, start=0.0)
print("Chance of 0, 1 or 2 failures next week:", np.exp(quote.log_prob([0, 1, 2])).round(3))

# With an unknown scale the quote has no finite total, and only a local rule can score it.
waits = np.array([0.8, 2.1, 0.3, 1.4, 0.9])
quote = gb.sequential_quote(lambda log_rate: dist.Exponential(jnp.exp(log_rate)), waits, start=0.0)
print("\nThe quote for the next wait is", quote)

plug_in = dist.Exponential(1 / waits.mean())
score = gb.rules.Hyvarinen()
candidates = np.array([0.5, 2.0, 8.0])
scores = jax.jit(lambda y: (score(plug_in, y), score(quote, y)))(candidates)
print("Hyvärinen scores, where lower is better\n wait  plug-in  sequential")
for wait, plain, sequential in zip(candidates, *scores, strict=True):
    print(f"{wait:5.1f} {plain:8.2f} {sequential:11.2f}")
