"""Do friends of friends become friends, beyond what factions explain? Writes network.png.

An exponential random graph model, fitted by pseudolikelihood. All the dyads of one network depend
on each other, so `Sandwich` measures the sampling spread on networks simulated from the estimate.

Data: the friendships of 34 members of a karate club that split in two, from Zachary (1977), as
shipped with networkx.
"""

import networkx as nx
import numpyro
import numpyro.distributions as dist

import genbayes as gb


def friendships(faction, ties):
    edges = numpyro.sample("edges", dist.Normal(0, 5))
    same_faction = numpyro.sample("same_faction", dist.Normal(0, 5))
    shared_friends = numpyro.sample("shared_friends", dist.Normal(0, 5))
    matches = [(same_faction, faction)]
    # The dependence here is weak, so short chains serve. Raise `sweeps` to check that.
    q = gb.families.ERGM(len(faction), edges=edges, matches=matches, gwesp=shared_friends, sweeps=5)
    gb.score_factor("ties", gb.rules.Pseudolikelihood(), q, obs=ties)


club = nx.karate_club_graph()
faction = [club.nodes[member]["club"] == "Officer" for member in club]
fit = gb.fit(friendships, faction, nx.to_numpy_array(club, weight=None), eta=gb.Sandwich())
print(fit)
gb.plots.estimates(fit).savefig("network.png")
