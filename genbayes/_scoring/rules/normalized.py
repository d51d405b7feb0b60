"""Rules that need the normalising constant."""

from dataclasses import dataclass

from genbayes._scoring.arrays import Array
from genbayes._scoring.rules.base import Rule
from genbayes._scoring.unnormalized import Unnormalized


@dataclass(frozen=True, repr=False)
class Log(Rule):
    """The logarithmic score, −log q(x), which gives the likelihood (Parry 2014, equation 4).

    Its entropy is Shannon's, and its divergence Kullback and Leibler's.

    >>> import numpyro.distributions as dist
    >>> print(f"{Log()(dist.Normal(0, 1), 1.0):.4f}")
    1.4189
    """

    def check(self, q: Unnormalized) -> None:
        self._require_normalizer(q)

    def terms(self, q: Unnormalized, x: Array) -> Array:
        return -q.log_density(x)[..., None]
