"""Double precision for models that would not run in it as they are written."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from genbayes._compiling.jaxprs import type_of
from genbayes._compiling.rewriting import Rewriter

_DTYPE_SETTINGS = ("dtype", "new_dtype", "preferred_element_type")
# What these compute depends on the width of their numbers.
_FIXED_WIDTH = {"bitcast_convert_type", "nextafter", "pure_callback"}


class Widened(Rewriter):
    """Runs code that was traced in single precision in double precision."""

    def read(self, value: Any) -> Any:
        is_single = getattr(value, "dtype", None) == np.float32
        return lax.convert_element_type(value, np.float64) if is_single else value

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Any:
        if eqn.primitive.name in _FIXED_WIDTH:
            pairs = zip(operands, eqn.invars, strict=True)
            return self.bind(eqn, [jnp.asarray(x, type_of(v).dtype) for x, v in pairs])
        single = [key for key in _DTYPE_SETTINGS if eqn.params.get(key, bool) == np.float32]
        if single:
            return self.bind(eqn, operands, **dict.fromkeys(single, np.dtype(float)))
        return super().step(eqn, operands)

    def bind(self, eqn: JaxprEqn, operands: list[Any], **settings: Any) -> Any:
        inner = {key: self._retraced(setting) for key, setting in eqn.params.items()}
        return super().bind(eqn, operands, **inner | settings)

    def _retraced(self, setting: Any) -> Any:
        """A setting, with any code in it widened, as a scatter or a linear solve has."""
        if isinstance(setting, tuple) and any(isinstance(x, Jaxpr) for x in setting):
            return getattr(setting, "_make", tuple)(map(self._retraced, setting))
        if not isinstance(setting, Jaxpr):
            return setting
        types = map(type_of, setting.invars)
        inputs = [self.read(np.empty(aval.shape, aval.dtype)) for aval in types]
        return jax.make_jaxpr(partial(self.run, setting))(*inputs)


def narrowed(value: Any) -> jax.ShapeDtypeStruct:
    """The shape and type that JAX's present precision gives to an input."""
    dtype = jax.dtypes.canonicalize_dtype(getattr(value, "dtype", type(value)))
    return jax.ShapeDtypeStruct(np.shape(value), dtype)


class WideCallbacks(Rewriter):
    """Lets `jax.pure_callback` carry 64-bit numbers, and be called for a batch of draws.

    XLA may call back on a thread of its own, where JAX would round both what goes in and what
    comes out. So each number travels as its raw bytes.
    """

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Any:
        if eqn.primitive.name != "pure_callback":
            return super().step(eqn, operands)
        inputs, outputs = ([type_of(v) for v in side] for side in (eqn.invars, eqn.outvars))
        types = (tuple(np.dtype(aval.dtype) for aval in side) for side in (inputs, outputs))
        results = jax.pure_callback(
            _OnBytes(eqn.params["callback"], *types),
            [jax.eval_shape(partial(_to_bytes, jnp), aval) for aval in outputs],
            *(_to_bytes(jnp, x) for x in operands),
            vmap_method=eqn.params["vmap_method"] or "sequential",
        )
        return [x.view(aval.dtype)[..., 0] for x, aval in zip(results, outputs, strict=True)]


def _to_bytes(xp: Any, array: Any) -> Any:
    return xp.array(array)[..., None].copy().view(np.uint8)


@dataclass(frozen=True)
class _OnBytes:
    callback: Any
    input_types: tuple[np.dtype, ...]
    output_types: tuple[np.dtype, ...]

    def __call__(self, *inputs: Any) -> list[np.ndarray]:
        pairs = zip(inputs, self.input_types, strict=True)
        with jax.enable_x64():
            results = self.callback(*(jnp.asarray(np.array(x).view(t)[..., 0]) for x, t in pairs))
        typed = map(np.asarray, results, self.output_types, strict=True)
        return [_to_bytes(np, x) for x in typed]
