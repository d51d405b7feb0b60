"""Which engine samples a target, and the options that users may give it."""

from typing import NamedTuple

from genbayes._sampling.engine import Engine
from genbayes._sampling.nuts.engine import MAX_DENSE_MASS, Nuts
from genbayes._sampling.nuts.kernel import Kernel
from genbayes._sampling.search.starts import Starts
from genbayes._sampling.workers import Workers
from genbayes._scoring.settings import check_count


class NutsOptions(NamedTuple):
    target_accept_prob: float | None = None
    max_tree_depth: int = 10
    dense_mass: bool | None = None


def engine_for(workers: Workers, options: NutsOptions, starts: Starts) -> Engine:
    """The engine for the target of `starts`."""
    accept_prob, depth, is_dense = options
    check_count("max_tree_depth", depth, 1, 20)
    if not (accept_prob is None or 0 < accept_prob < 1):
        raise ValueError(f"target_accept_prob must lie between 0 and 1, not {accept_prob}.")
    if is_dense not in (None, True, False):
        raise ValueError(f"dense_mass must be None, True or False, not {is_dense!r}.")
    if is_dense and starts.target.size > MAX_DENSE_MASS:
        raise ValueError(
            f"dense_mass=True has a limit of {MAX_DENSE_MASS:,} parameters, and the model has "
            f"{starts.target.size:,}. Leave it out."
        )
    return Nuts(starts, workers, Kernel(depth), accept_prob, is_dense)
