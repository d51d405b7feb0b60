"""Giving values to a model's latent sites, inside `scan` and `cond` too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro.primitives import Messenger, apply_stack

from genbayes._model.messages import Site

# A message of this type goes through the model's handlers only to have its name prefixed.
_ASK_PREFIX = "genbayes_prefix"


class Visit(NamedTuple):
    """Where a latent site is met: its full name, and the length and step of any `scan` round it."""

    name: str
    steps: tuple[int, ...] = ()
    step: Any = ()


# A function that gives a latent site its value.
Choice = Callable[[Visit, Site], Any]


def _scope_prefix() -> str:
    """What `handlers.scope` would put before a name here, up to the nearest `scan` or `cond`."""
    message = {"type": _ASK_PREFIX, "name": "?", "value": (), "kwargs": {}, "infer": {}}
    return apply_stack(message | {"is_observed": False, "cond_indep_stack": []})["name"][:-1]


class _FollowControlFlow(Messenger):
    """Follows the model into each `scan` and `cond`, whose insides NumPyro hides from handlers."""

    def __init__(self, places: list[Visit]) -> None:
        self.places = places
        super().__init__()

    def process_message(self, msg: Site) -> None:
        if msg["type"] == _ASK_PREFIX:
            msg["stop"] = True
        elif msg["type"] == "control_flow":
            here = self.places[-1]._replace(name=self.places[-1].name + _scope_prefix())
            enter = self._enter_scan if len(msg["args"]) == 5 else self._enter_cond
            msg["args"] = enter(here, *msg["args"])

    def _inside(self, place: Visit, function: Callable[..., Any], *args: Any) -> Any:
        self.places.append(place)
        try:
            with _FollowControlFlow(self.places):
                return function(*args)
        finally:
            self.places.pop()

    def _enter_scan(
        self, here: Visit, function: Any, init: Any, xs: Any, length: int | None, reverse: bool
    ) -> tuple[Any, ...]:
        count = len(jax.tree.leaves(xs)[0]) if length is None else length

        def body(carry: Any, x: Any) -> Any:
            return self._inside(Visit(here.name, (*here.steps, count), x[0]), function, carry, x[1])

        # NumPyro stacks a site's values in the order of the steps, also when they run backwards.
        return body, init, (jnp.arange(count)[:: -1 if reverse else 1], xs), count, reverse

    def _enter_cond(self, here: Visit, test: Any, *rest: Any) -> tuple[Any, ...]:
        *branches, operand = rest
        return test, *(lambda x, f=f: self._inside(here, f, x) for f in branches), operand


class Assign(_FollowControlFlow):
    """Gives each latent site the value `choose(visit, site)`."""

    def __init__(self, choose: Choice) -> None:
        self.choose = choose
        super().__init__([Visit("")])

    def process_message(self, msg: Site) -> None:
        super().process_message(msg)
        if msg["type"] == "control_flow":
            msg["kwargs"]["substitute_stack"].append(("substitute", self._value))
        elif msg["type"] == "sample" and msg["value"] is None:
            msg["value"] = self._value(msg)

    def _value(self, site: Site) -> Any:
        if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
            return None
        return self.choose(self.places[-1]._replace(name=self.places[-1].name + site["name"]), site)
