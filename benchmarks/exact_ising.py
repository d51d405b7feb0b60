"""The calibrated posterior of a 4 × 4 Ising model beside the exact one, on 200 replicates."""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax

import genbayes as gb
from benchmarks.fields import ising
from tests.models import fit

first, second = gb.families.lattice(4, 4).T
states = np.array(list(itertools.product([-1, 1], repeat=16)))
statistics = np.column_stack([np.sum(states[:, first] * states[:, second], 1), states.sum(1)])
drawn = np.random.default_rng(0).choice(len(states), 200, p=softmax(statistics @ [0.2, 0.1]))

distinct, counts = np.unique(statistics, axis=0, return_counts=True)
grid = np.array(list(itertools.product(np.linspace(0.1, 0.3, 201), np.linspace(0, 0.2, 201))))
log_normaliser = logsumexp(grid @ distinct.T, b=counts, axis=1)
mass = softmax(grid @ statistics[drawn].sum(0) - 200 * log_normaliser - (grid**2).sum(1) / 200)
mean = mass @ grid
print("exact: mean", mean.round(4), "sd", np.sqrt(mass @ (grid - mean) ** 2).round(4))

for eta in (gb.Sandwich(), 1):
    table = fit(ising, states[drawn], 4, eta=eta, num_samples=5000).summary().round(4)
    print(f"eta={eta}: mean", table["mean"].to_numpy(), "sd", table["sd"].to_numpy())
