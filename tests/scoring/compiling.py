"""Compiling these small computations takes far longer than running them."""

import jax
import numpy as np


def quick_jit(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def compiled(function, jit=quick_jit):
    """The result of a function without arguments, compiled whole, as NumPy arrays."""
    return jax.tree.map(np.asarray, jit(function)())
