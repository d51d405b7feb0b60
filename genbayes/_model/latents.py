"""A model's latent sites, laid end to end in one unconstrained vector."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from numpyro.distributions import ImproperUniform, biject_to
from numpyro.distributions.transforms import Transform
from numpyro.primitives import Messenger

from genbayes._model.messages import Site, mask_of, scan_step, unwrap
from genbayes._model.tempering import refuse_discrete

# Only sites get out of a `scan`, so each latent leaves a note in one just before its own.
_NOTE = "\0note"


class Visit(NamedTuple):
    """Where a latent site is met. In a `scan`, its name still lacks any outer `scope`."""

    key: tuple[int, str]
    steps: tuple[int, ...] = ()
    step: Any = ()


@dataclass(frozen=True)
class Latent:
    name: str
    start: int
    shape: tuple[int, ...]
    is_improper: bool

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + prod(self.shape))


Layout = dict[tuple[int, str], Latent]


class Assign(Messenger):
    """Gives each latent site the value `choose(visit, site)`, inside control flow too."""

    def __init__(self, choose: Callable[[Visit, Site], Any]) -> None:
        self.choose = choose
        self.blocks = 0
        super().__init__()

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            self.blocks += 1
            inner = partial(self._visit, self.blocks, msg["args"])
            msg["kwargs"]["substitute_stack"].append(("substitute", inner))
        elif msg["type"] == "sample" and msg["value"] is None:
            msg["value"] = self._visit(0, (), msg)

    def _visit(self, block: int, arguments: tuple[Any, ...], site: Site) -> Any:
        if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
            return None
        visit = Visit((block, site["name"]))
        if (step := scan_step(site)) is not None:
            if len(arguments) != 5:
                raise ValueError(
                    f"Site '{site['name']}' is a latent variable in a scan inside a cond. Move the "
                    "scan out, and choose between its results with jnp.where."
                )
            _, _, xs, length, reverse = arguments
            length = length or len(jax.tree.leaves(xs)[0])
            visit = Visit(visit.key, (length,), length - 1 - step if reverse else step)
        return self.choose(visit, site)


def _bijection(site: Site) -> Transform:
    support = site["fn"].support
    if support.is_discrete:
        refuse_discrete(site["name"])
    try:
        return biject_to(support)
    except NotImplementedError:
        raise ValueError(
            f"NUTS cannot move on the support of site '{site['name']}', {support}. "
            "Reparametrise the site with numpyro.handlers.reparam."
        ) from None


def _leave_note(visit: Visit, value: Any) -> None:
    numpyro.deterministic(f"{visit.key}{_NOTE}", value)


def take_notes(sites: dict[str, Site]) -> dict[str, Any]:
    """Remove the notes from a trace, and return them under their latents' full names."""
    names = list(sites)
    return {names[i + 1]: sites.pop(name)["value"] for i, name in enumerate(names) if _NOTE in name}


def discover(layout: Layout, visit: Visit, site: Site) -> Any:
    """Add the site to the layout, and give it any value that it can take."""
    transform = _bijection(site)
    shape = transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))
    start = max((latent.span.stop for latent in layout.values()), default=0)
    is_improper = isinstance(unwrap(site["fn"]), ImproperUniform) or mask_of(site["fn"]) is False
    layout.setdefault(visit.key, Latent(site["name"], start, (*visit.steps, *shape), is_improper))
    _leave_note(visit, 0.0)
    return transform(jnp.zeros(shape))


def with_full_names(layout: Layout, notes: dict[str, Any]) -> Layout:
    for name in (name for name, note in notes.items() if jnp.ndim(note) > 1):
        raise ValueError(
            f"Site '{name}' is a latent variable inside nested scans, which NumPyro cannot index. "
            "Flatten them into one scan, or use a plate for the inner one."
        )
    named = zip(layout.items(), notes, strict=True)
    return {key: replace(latent, name=name) for (key, latent), name in named}


def constrain(layout: Layout, z: jax.Array, visit: Visit, site: Site) -> Any:
    """The site's value at `z`. Its note is the log Jacobian, which no mask or scale touches."""
    latent, transform = layout[visit.key], _bijection(site)
    free = z[latent.span].reshape(latent.shape)[visit.step]
    value = transform(free)
    log_jacobian = jnp.sum(transform.log_abs_det_jacobian(free, value))
    missing = numpyro.get_mask() if site["name"].endswith("_unobserved") else None
    if missing is not None:
        # `obs_mask` also makes a latent for each entry that was observed, with no density at
        # all. Nothing reads those, so a standard normal keeps them from drifting for ever.
        squares = jnp.reshape(free**2, (*site["fn"].batch_shape, -1)).sum(-1)
        log_jacobian -= 0.5 * jnp.sum(jnp.where(missing, 0, squares))
    _leave_note(visit, log_jacobian)
    return value


def unconstrain(choose: Callable[[Visit, Site], Any], visit: Visit, site: Site) -> Any:
    """The value that `choose` gives. Its note is the same value, unconstrained."""
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    value = jnp.broadcast_to(jnp.asarray(choose(visit, site), float), shape)
    _leave_note(visit, _bijection(site).inv(value))
    return value
