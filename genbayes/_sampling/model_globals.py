"""The globals that a model's code names, read in one process and set in another.

A worker imports the user's modules afresh, so it lacks whatever the caller has assigned since.
Both sides make the same walk from the model: one records each global, and the other sets it.
"""

import dis
import gc
import importlib
import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

# Pickled values, by their module, their class if any, and their name.
Snapshot = dict[tuple[str, str, str], bytes]

_ABSENT = object()
# These are never the user's own code, even when they run from a checkout.
_LIBRARIES = {"genbayes", "jax", "numpyro", *sys.stdlib_module_names}


class _Slot(NamedTuple):
    """A name in a module's dict or in a class, which need not be bound."""

    owner: dict[str, Any] | type
    name: str

    @property
    def key(self) -> tuple[str, str, str]:
        if isinstance(self.owner, type):
            return _module_name(self.owner.__module__), self.owner.__qualname__, self.name
        return _module_name(self.owner["__name__"]), "", self.name

    @property
    def is_copy(self) -> bool:
        """Whether the owner was itself sent with its values, as Dask sends a script's code."""
        if isinstance(self.owner, type):
            return _pickled(self.owner) is None
        return "__spec__" not in self.owner

    def get(self) -> Any:
        names = vars(self.owner) if isinstance(self.owner, type) else self.owner
        return names.get(self.name, _ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        else:
            self.owner[self.name] = value

    def restore(self, value: Any) -> None:
        if value is not _ABSENT:
            self.set(value)
        elif isinstance(self.owner, type):
            delattr(self.owner, self.name)
        else:
            del self.owner[self.name]


def _module_name(name: str) -> str:
    """A spawned process runs the caller's script under another name."""
    return "__main__" if name == "__mp_main__" else name


@cache
def _is_installed(file: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(file).is_relative_to(folder) for folder in folders)


def _is_users(module: Any) -> bool:
    if not isinstance(module, str) or module.partition(".")[0] in _LIBRARIES:
        return False
    if _module_name(module) == "__main__":
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return module in sys.modules and not (file and _is_installed(file))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _walk(root: Any, meet: Callable[[_Slot], None]) -> None:
    """Call `meet` on each slot that the user's code in `root` may read, and then follow its value.

    Code does not show whose attribute it reads, so each attribute that any of it
    names is looked for in every module and class that is reached.
    """
    pending: list[Any] = [root]
    seen, met = {}, set()
    owners: list[dict[str, Any] | type] = []
    attributes: set[str] = set()

    def follow(slot: _Slot) -> None:
        if (id(slot.owner), slot.name) not in met and not slot.name.startswith("__"):
            met.add((id(slot.owner), slot.name))
            meet(slot)
            pending.append(slot.get())

    def read(function: FunctionType) -> None:
        for step in _instructions(function.__code__):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                follow(_Slot(function.__globals__, step.argval))
            elif step.opname == "IMPORT_NAME":
                pending.append(sys.modules.get(step.argval))
            elif isinstance(step.argval, str) and step.opcode in (*dis.hasname, *dis.hasconst):
                attributes.add(step.argval)

    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            # Asking the item for its class, as `isinstance` may, could run a proxy's code.
            kind = type(item)
            if kind is FunctionType:
                pending += [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
                if _is_users(item.__globals__.get("__name__")):
                    read(item)
            elif issubclass(kind, ModuleType):
                owners += [vars(item)] if _is_users(vars(item).get("__name__")) else []
            elif issubclass(kind, type):
                if _is_users(item.__module__):
                    owners.append(item)
                    pending += [*item.__bases__, *vars(item).values()]
            elif kind is not FrameType:
                pending += [kind, *filter(gc.is_tracked, gc.get_referents(item))]
        if not pending:
            for owner in owners:
                for name in sorted(attributes):
                    follow(_Slot(owner, name))


class _Pickler(pickle.Pickler):
    """Pickles a wrapped function, such as `jnp.exp`, by its name, as it would a plain one."""

    def reducer_override(self, item: Any) -> Any:
        if callable(item) and hasattr(item, "__wrapped__"):
            name = getattr(item, "__name__", "")
            if getattr(sys.modules.get(item.__module__), name, None) is item:
                return name
        return NotImplemented


def _pickled(value: Any) -> bytes | None:
    """None for what cannot travel, such as a module or a lock, which each process has to make."""
    if value is _ABSENT:
        return None
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception:
        return None
    return file.getvalue()


def snapshot(root: Any) -> Snapshot:
    """The present value of each global and class attribute that the code in `root` names."""
    found: Snapshot = {}
    # Two names for one array share its bytes, and so are one array again on arrival.
    by_identity: dict[int, bytes | None] = {}

    def record(slot: _Slot) -> None:
        value = slot.get()
        if id(value) not in by_identity:
            by_identity[id(value)] = _pickled(value)
        if pickled := by_identity[id(value)]:
            found[slot.key] = pickled

    _walk(root, record)
    return found


def adopt(root: Any, values: Snapshot) -> ExitStack:
    """Set the globals that differ from a snapshot. Closing the result puts them back."""
    undo = ExitStack()
    arrived: dict[int, Any] = {}

    def update(slot: _Slot) -> None:
        pickled, own = values.get(slot.key), slot.get()
        if pickled is None or (present := _pickled(own)) == pickled:
            return
        # This came with its owner, and a second copy would be of another class.
        if present is None and own is not _ABSENT and slot.is_copy:
            return
        # If a value that matters cannot be set, the traced code differs, and is refused.
        with suppress(Exception):
            if id(pickled) not in arrived:
                arrived[id(pickled)] = pickle.loads(pickled)
            # Pickles name their modules, so only those of one process can show values to differ.
            if _pickled(arrived[id(pickled)]) != present:
                slot.set(arrived[id(pickled)])
                undo.callback(slot.restore, own)

    # The model may import a module only when it runs.
    for module in sorted({module for module, _, _ in values}):
        with suppress(ImportError):
            importlib.import_module(module)
    _walk(root, update)
    return undo
