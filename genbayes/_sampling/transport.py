"""Sending a `Target` to another process, which must then compute what the caller traced.

A jaxpr does not pickle, so the other process traces the model again, with the caller's globals. It
takes the caller's arrays in place of its own, and refuses the model if the code is not the same.
"""

import copyreg
import hashlib
import io
import pickle
import re
import threading
from collections.abc import Iterator, MappingView
from dataclasses import replace
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
import numpyro
from numpyro.distributions import Distribution

from genbayes._model.building import build_target
from genbayes._model.target import Target
from genbayes._sampling import model_globals
from genbayes._sampling.workers import current_channel

# Machines round differently, by far less than this.
_CALLBACK_TOLERANCE = 1e-9
# Text that differs between processes which hold the same thing.
_INCIDENTAL = re.compile(r"0x[0-9a-fA-F]+|__(mp_)?main__")
_CAUSES = (
    "The model depends on something that cannot be sent there: an environment variable, a file, "
    "an unseeded random number, a global that does not pickle or that belongs to an installed "
    "package, or a setting or version of JAX or NumPyro. Pass such values as arguments of the "
    "model, and give the workers the same settings and versions; or leave executor out."
)

# Globals are shared by all of a worker's threads.
_arrival_lock = threading.RLock()


class _Signature(NamedTuple):
    """A digest of the traced code, and its values at one point if it calls back into Python."""

    digest: str
    values: np.ndarray


class _Parcel(NamedTuple):
    """A target on its way to another process.

    `packed` holds the call and its arrays. `code` is left to the executor's own pickler.
    """

    packed: bytes
    code: list[Any]
    globals: model_globals.Snapshot
    validates: bool
    signature: _Signature


class _Packer(pickle.Pickler):
    """Pickles data apart, because JAX rounds an array that is unpickled outside 64-bit mode."""

    def __init__(self, file: io.BytesIO, code: list[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.code = code

    def persistent_id(self, item: Any) -> int | None:
        # Some executors can send more of these than `pickle` can.
        if not isinstance(item, (FunctionType, type, ModuleType, MappingProxyType, MappingView)):
            return None
        self.code.append(item)
        return len(self.code) - 1


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: _Parcel) -> None:
        super().__init__(io.BytesIO(parcel.packed))
        self.code = parcel.code

    def persistent_load(self, index: int) -> Any:
        return self.code[index]


def _words(item: Any) -> Iterator[str]:
    """The parts of a program's key, as text that is the same in every process."""
    if isinstance(item, tuple | list):
        yield f"{len(item)} parts"
        for part in item:
            yield from _words(part)
    elif isinstance(item, set | frozenset):
        yield from sorted(" ".join(_words(part)) for part in item)
    elif isinstance(item, bytes):
        yield hashlib.sha256(item).hexdigest()
    elif callable(item) and not isinstance(item, type):
        yield type(item).__name__
    else:
        yield _INCIDENTAL.sub("", repr(item))


def _signature_of(target: Target) -> _Signature:
    words = list(_words(target.traced.program._key))
    values = np.zeros(0)
    if "pure_callback" in words:
        # The code does not show what a callback computes. Any point with no symmetry serves.
        z = np.cos(1.0 + np.arange(target.size))
        values = np.hstack([target.entry(name, z) for name in ("log_prior", "terms")])
    return _Signature(hashlib.sha256("\n".join(words).encode()).hexdigest(), values)


_signatures: WeakKeyDictionary[Target, _Signature] = WeakKeyDictionary()


def _pack(target: Target) -> _Parcel:
    file = io.BytesIO()
    code: list[Any] = []
    with jax.enable_x64():
        if target not in _signatures:
            _signatures[target] = _signature_of(target)
        _Packer(file, code).dump((target.call, target.traced.constants, target.traced.replaceable))
        values = model_globals.snapshot(target.call)
    return _Parcel(file.getvalue(), code, values, Distribution._validate_args, _signatures[target])


def _trace_again(call: Any, constants: list[Any], replaceable: Any, sent: _Signature) -> Target:
    """The target traced in this process with the caller's arrays, if its code is the same."""
    try:
        target = build_target(call)
    except Exception as error:
        raise ValueError(
            f"The model ran in the calling process, but fails in this one ({error!r}). {_CAUSES}"
        ) from error
    # Arrays of other shapes mean other code, and must not be run.
    if list(map(np.shape, constants)) == list(map(np.shape, target.traced.constants)):
        traced = replace(target.traced, constants=constants, replaceable=replaceable)
        target = replace(target, traced=traced)
        found = _signature_of(target)
        if found.digest == sent.digest and np.allclose(
            found.values, sent.values, _CALLBACK_TOLERANCE, 0, equal_nan=True
        ):
            return target
    raise ValueError(f"The model computes something else in another process. {_CAUSES}")


def _unpack(parcel: _Parcel) -> Target:
    with jax.enable_x64(), numpyro.validation_enabled(parcel.validates):
        call, constants, replaceable = _Unpacker(parcel).load()
        with model_globals.adopt(call, parcel.globals) as undo:
            if current_channel.get() is not None:
                # In a task the caller's globals stay set, because callbacks and custom derivatives
                # read them later, in other tasks' threads too.
                undo.pop_all()
            return _trace_again(call, constants, replaceable, parcel.signature)


class _Received(Target):
    """A target that is traced on first use.

    An error in unpickling would kill a worker, whereas one in its task reaches the caller. And a
    scheduler that only passes the target on never runs the model.
    """

    def __init__(self, parcel: _Parcel) -> None:
        vars(self)["parcel"] = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        return _Received, (vars(self)["parcel"],)

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__"):
            with _arrival_lock:
                if type(self) is _Received:
                    state = vars(_unpack(vars(self)["parcel"]))
                    object.__setattr__(self, "__dict__", state)
                    object.__setattr__(self, "__class__", Target)
        return object.__getattribute__(self, name)


copyreg.pickle(Target, lambda target: (_Received, (_pack(target),)))
