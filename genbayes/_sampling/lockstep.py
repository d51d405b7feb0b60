"""Batching for accelerators: threads that each follow one chain share each compiled call.

A GPU runs many chains in the time of one. Tasks stay plain sequential code, and meet here.
"""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import jax

# The sizes of a batch. Each needs a compilation of its own, so there are only two.
_FEW, _MANY = 4, 32

Batched = Callable[[Hashable, list[Any], int], list[Any]]
_Call = tuple[Hashable, Any, Future[Any]]


class Lockstep:
    """Holds each task's call until all the running tasks have made one."""

    def __init__(self, num_tasks: int) -> None:
        self.width = _FEW if num_tasks <= _FEW else _MANY
        self._unfinished = num_tasks
        self._waiting: list[_Call] = []
        self._changed = threading.Condition()

    def expect_fewer(self, num_tasks: int) -> None:
        """Stop waiting for tasks that have ended, or will never start."""
        with self._changed:
            self._unfinished -= num_tasks
            self._changed.notify_all()

    def call(self, kind: Hashable, batched: Batched, arguments: Any) -> Any:
        """This task's share of `batched(kind, the arguments of each call of that kind, width)`."""
        result: Future[Any] = Future()
        with self._changed:
            self._waiting.append((kind, arguments, result))
            self._changed.wait_for(lambda: result.done() or self._is_full())
            # Whoever finds the batch full runs it, without the lock, which Ctrl-C needs.
            taken = self._waiting if self._is_full() else []
            self._waiting = self._waiting[len(taken) :]
        self._serve(batched, taken)
        return result.result()

    def _is_full(self) -> bool:
        return len(self._waiting) >= min(self.width, self._unfinished)

    def _serve(self, batched: Batched, waiting: list[_Call]) -> None:
        for kind in {kind for kind, _, _ in waiting}:
            alike = [call for call in waiting if call[0] == kind]
            try:
                values = batched(kind, [arguments for _, arguments, _ in alike], self.width)
            except Exception as error:
                for _, _, result in alike:
                    result.set_exception(error)
            else:
                for (_, _, result), value in zip(alike, values, strict=True):
                    result.set_result(value)
        with self._changed:
            self._changed.notify_all()


def for_tasks(count: int) -> Lockstep | None:
    """A way to batch `count` tasks on an accelerator, or None on a CPU.

    On a CPU threads are faster, because in a batch every chain waits for the longest trajectory.
    """
    return None if jax.default_backend() == "cpu" else Lockstep(count)
