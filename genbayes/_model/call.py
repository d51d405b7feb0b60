"""A model with its arguments, and one run of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from genbayes._model import latents, observations
from genbayes._model.inputs.arguments import check_indexes, copy_argument
from genbayes._model.messages import Site, notes_of, support_of, unwrap
from genbayes._model.tempering import DataSites
from genbayes._model.visits import Assign, Choice
from genbayes._scoring.arrays import is_traced


def _is_whole(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all() and (np.floor(values) == values).all())


class _CheckSites(Messenger):
    """Refuses what only SVI can fit, and gives observed values the type that their site expects."""

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ValueError(
                f"Plate '{msg['name']}' is subsampled, so NUTS would see one random batch and "
                "not the data. Remove subsample_size, or run gb.tempered(model, eta) under SVI."
            )
        if msg["type"] == "param" and (msg["value"] is None or "_control_flow_done" in msg):
            raise ValueError(
                f"Site '{msg['name']}' is a numpyro.param, which has no prior and would stay at "
                "its start. Give it a prior with numpyro.sample, or fix it with "
                f"numpyro.handlers.substitute(model, {{'{msg['name']}': value}})."
            )
        if msg["type"] != "sample" or not msg["is_observed"] or msg["value"] is None:
            return
        if isinstance(unwrap(msg["fn"]), dist.Unit):
            return
        value = observations.as_observed(msg["name"], msg["value"])
        if not support_of(msg["fn"]).is_discrete:
            value = value.astype(float)
        elif value.dtype == bool or (not is_traced(value) and _is_whole(value)):
            value = value.astype(int)
        msg["value"] = value


@dataclass(frozen=True)
class Call:
    """A model with its arguments."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    data_sites: Any = None

    @classmethod
    def of(
        cls, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None, data_sites: Any
    ) -> Call:
        if not callable(model):
            raise TypeError(f"The first argument must be a NumPyro model, not {model!r}.")
        check_indexes(args, kwargs)
        names = DataSites(data_sites).names
        return cls(model, tuple(map(copy_argument, args)), copy_argument(dict(kwargs or {})), names)

    @property
    def lengths(self) -> set[int]:
        """The numbers of rows that the arguments have."""
        parts = jax.tree.leaves([self.args, self.kwargs], lambda x: hasattr(x, "shape"))
        # A distribution or a class among the arguments has a `shape` too, but that is a method.
        shapes = (getattr(x, "shape", ()) for x in parts)
        return {shape[0] for shape in shapes if isinstance(shape, tuple) and shape}

    def run(self, choose: Choice, key: Any = None) -> tuple[dict[str, Site], dict[str, Any]]:
        """The model's sites, with latent values from `choose`, and the notes that it left."""
        # The model runs more than once, and may change its arguments in place.
        args = [copy_argument(argument) for argument in self.args]
        roles, seeded = DataSites(self.data_sites), handlers.seed(rng_seed=key)
        with handlers.trace() as sites, Assign(choose), seeded, roles, _CheckSites():
            self.model(*args, **copy_argument(self.kwargs))
        roles.check_names(must_be_observed=key is None)
        return sites, notes_of(sites)

    def run_at(self, layout: latents.Layout, z: jax.Array) -> tuple[dict[str, Site], Any]:
        """The model's sites at the unconstrained point `z`, and each latent's log Jacobian."""
        return self.run(partial(latents.constrain, layout, z))
