"""The diagnostics of Metropolis chains: how often they move, and the error of any stand-in."""

import numpy as np

from genbayes._sampling.engine import ByChain, Health

# In Monte Carlo errors. One this small adds 3% to the total error.
MAX_ERROR = 0.25


def _longest_stay(has_moved: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(np.r_[True, has_moved[1:], True])).max())


def health(statistics: dict[str, np.ndarray]) -> Health:
    """There are no notices, because a chain that fails its checks is replaced by NUTS."""
    accepted, steps = statistics["acceptance_rate"], statistics["n_steps"]
    never, error = np.zeros(len(steps), bool), statistics["approximation_error"].max()
    by_chain = {
        "acceptance rate": ByChain(np.average(accepted, 1, steps), "{:.2f}", never),
        "proposals per draw": ByChain(steps.mean(1), "{:.1f}", never),
        "longest stay, in draws": ByChain(
            np.array([*map(_longest_stay, accepted > 0)]), "{}", never
        ),
    }
    if not error:
        standard = (
            "The draws are exact. Each proposal was independent of the last, and came from a "
            "fitted normal. NUTS would have run if a chain had stuck, or a tail had been too heavy."
        )
        checks = ["R-hat", "ESS", "the test for sticking"]
        return Health("independent Metropolis", [], checks, standard, by_chain)
    bound = f"{np.ceil(100 * error) / 100:.2f} of the Monte Carlo error"
    standard = (
        "The draws come from a cubic approximation of the log density, so those say little. "
        f"Measured against the exact density, it moves any mean by {bound} or less. Past "
        f"{MAX_ERROR}, every draw would have been evaluated."
    )
    checks = [f"the cubic's measured error ({bound})"]
    return Health("independent Metropolis on a cubic approximation", [], checks, standard, by_chain)
