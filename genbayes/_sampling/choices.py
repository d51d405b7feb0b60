"""Which engine samples a target, and the options that users may give it."""

from typing import NamedTuple

from genbayes._sampling.engine import Engine
from genbayes._sampling.metropolis.engine import Metropolis
from genbayes._sampling.nuts.engine import MAX_DENSE_MASS, Nuts
from genbayes._sampling.nuts.kernel import Kernel
from genbayes._sampling.search.starts import Starts
from genbayes._sampling.workers import Workers
from genbayes._scoring.settings import check_count, check_option

_USUAL_DEPTH = 10


class SamplerOptions(NamedTuple):
    sampler: str = "auto"
    target_accept_prob: float | None = None
    max_tree_depth: int | None = None
    dense_mass: bool | None = None


def engine_for(workers: Workers, options: SamplerOptions, starts: Starts) -> Engine:
    """The engine for the target of `starts`. Any option of NUTS that is set selects NUTS."""
    sampler, accept_prob, depth, is_dense = options
    check_option("sampler", sampler, ("auto", "nuts"))
    depth = _USUAL_DEPTH if depth is None else depth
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
    nuts = Nuts(starts, workers, Kernel(depth), accept_prob, is_dense)
    # Some proposals lie very far out, and a whole batch would wait for the solver there.
    is_auto = options == SamplerOptions() and not starts.target.has_solver
    return Metropolis(starts, workers, nuts) if is_auto else nuts
