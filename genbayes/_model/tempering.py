"""Which sites are data, and `tempered`, which raises them alone to a power."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import numpy as np
from numpyro.distributions import Unit
from numpyro.primitives import Messenger

from genbayes._model import observations
from genbayes._model.factors import Factor
from genbayes._model.messages import Site, is_part_of_a_prior, unwrap
from genbayes._scoring.arrays import is_traced, require_constant


def refuse_discrete(name: str) -> None:
    raise ValueError(
        f"Site '{name}' is a discrete latent variable. NUTS cannot sample it, and enumeration "
        "would put eta inside the sum over its values. Sum it out, for example with "
        "numpyro.distributions.MixtureSameFamily; if it is data, pass it as obs=."
    )


class DataSites(Messenger):
    """Marks each observed site as data or prior, in `site["infer"]["role"]`."""

    def __init__(self, names: str | Iterable[str] | None) -> None:
        self.names = None if names is None else {names} if isinstance(names, str) else set(names)
        self.seen: dict[str, bool] = {}
        super().__init__()

    def process_message(self, msg: Site) -> None:
        if msg["type"] not in ("sample", "deterministic"):
            return
        self.seen[msg["name"]] = msg.get("is_observed", False)
        if self.seen[msg["name"]]:
            msg["infer"] = {**msg["infer"], "role": self._role(msg)}

    def _role(self, site: Site) -> str:
        name, fn, settled = site["name"], unwrap(site["fn"]), site["infer"].get("role")
        if settled == "prediction":
            return settled
        if self.names is not None:
            return "data" if name in self.names else "prior"
        if settled or isinstance(fn, Factor):
            return settled or "data"
        cure = (
            "so it could be data, which eta tempers, or part of the prior, which it does not. "
            "List all the sites that are data in data_sites=[...]."
        )
        if not isinstance(fn, Unit):
            message = f"The value observed at site '{name}' depends on a parameter, {cure}"
            site["value"] = require_constant(site["value"], message)
            return "data"
        if is_part_of_a_prior(name, self.seen):
            return "prior"
        raise ValueError(f"Site '{name}' is a bare numpyro.factor, {cure}")

    def check_names(self, *, must_be_observed: bool) -> None:
        observed = [name for name, is_observed in self.seen.items() if is_observed]
        unknown = (self.names or set()) - set(observed if must_be_observed else self.seen)
        if unknown:
            raise ValueError(
                f"data_sites names {sorted(unknown)}, which the model does not observe. "
                f"Its observed sites and factors are {observed}."
            )


class _Temper(Messenger):
    def __init__(self, eta: Any) -> None:
        self.eta = eta
        super().__init__()

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and msg["infer"].get("role") == "data":
            scale = self.eta if msg["scale"] is None else self.eta * msg["scale"]
            msg["scale"] = observations.require_fixed_weight(msg["name"], "scale", scale)

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and not msg["is_observed"] and msg["infer"].get("enumerate"):
            refuse_discrete(msg["name"])


def check_eta(eta: Any) -> None:
    number = np.ndim(eta) == 0 and np.asarray(eta).dtype.kind in "iuf"
    if not (number and 0 < eta < np.inf):
        raise ValueError(f"eta must be a positive, finite number, not {eta!r}.")


def tempered(
    model: Callable[..., Any], eta: Any, data_sites: Iterable[str] | None = None
) -> Callable[..., Any]:
    """The same model with its data, and only its data, raised to the power `eta`.

    Priors and Jacobian terms are untouched, unlike under `numpyro.handlers.scale`. A site's own
    scale and mask still apply. The result is an ordinary NumPyro model, for `MCMC` or `SVI`.

    Parameters
    ----------
    model
        A NumPyro model.
    eta
        The learning rate, a positive number.
    data_sites
        All the sites that are data. By default they are the observed sample sites and the loss and
        score factors; a bare `numpyro.factor`, or an observed value that depends on a parameter, is
        then an error.

    Examples
    --------
    >>> import genbayes as gb, numpyro, numpyro.distributions as dist
    >>> def model():
    ...     theta = numpyro.sample("theta", dist.Normal(0, 1))
    ...     numpyro.sample("y", dist.Normal(theta, 1), obs=2.0)
    >>> half = gb.tempered(model, 0.5)
    >>> _, trace = numpyro.infer.util.log_density(half, (), {}, {"theta": 0.0})
    >>> trace["theta"]["scale"], trace["y"]["scale"]
    (None, 0.5)
    """
    if not is_traced(eta):
        check_eta(eta)
    names = DataSites(data_sites).names

    @wraps(model, updated=())
    def tempered_model(*args: Any, **kwargs: Any) -> Any:
        roles = DataSites(names)
        with _Temper(eta), roles:
            result = model(*args, **kwargs)
        roles.check_names(must_be_observed=False)
        return result

    return tempered_model
