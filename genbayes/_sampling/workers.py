"""Where tasks run, how they show progress, and how Ctrl-C stops them."""

import os
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from genbayes._sampling import lockstep
from genbayes._sampling.lockstep import Lockstep
from genbayes._sampling.numerics import numerics

# A forked process has the same value as its parent, whereas any other makes its own.
_LINEAGE = uuid.uuid4()
_FORKED = (
    "The executor forks its workers, and JAX hangs in a forked process. Make them with "
    'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")), under '
    '`if __name__ == "__main__":`, or leave executor out to use threads.'
)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, carrying whatever had been made by then."""

    def __init__(self, made: Any = None) -> None:
        super().__init__()
        self.made = made


@dataclass
class Channel:
    """What a task shares with the thread that waits for it.

    Only `origin` reaches another process, where it shows whether that process was forked.
    """

    stop: threading.Event = field(default_factory=threading.Event)
    on_steps: Callable[[int], Any] | None = None
    lockstep: Lockstep | None = None
    made: Callable[[], Any] = lambda: None
    origin: tuple[uuid.UUID, int] = field(default_factory=lambda: (_LINEAGE, os.getpid()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (), {"origin": self.origin}

    def report(self, steps: int, made: Callable[[], Any]) -> None:
        """Count some steps, leave a way to get the work so far, and end the task if asked to."""
        self.made = made
        if self.on_steps:
            self.on_steps(steps)
        if self.stop.is_set():
            raise Interrupted


current_channel: ContextVar[Channel | None] = ContextVar("current_channel", default=None)
_background = ThreadPoolExecutor(1)


def _run[Item, Result](task: Callable[[Item], Result], item: Item, channel: Channel) -> Result:
    lineage, process = channel.origin
    if lineage == _LINEAGE and process != os.getpid():
        raise ValueError(_FORKED)
    token = current_channel.set(channel)
    try:
        with numerics():
            return task(item)
    finally:
        current_channel.reset(token)


def in_background[Item](task: Callable[[Item], Any], item: Item) -> None:
    """Start a task whose only use is to fill a cache. Whoever needs it meets any error again."""
    _background.submit(_run, task, item, Channel(lockstep=lockstep.for_tasks(1)))


@dataclass(frozen=True)
class Workers:
    """Threads that share one compiled sampler, or the user's executor."""

    executor: Executor | None = None
    progress_bar: bool = False

    def __post_init__(self) -> None:
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, not {self.executor!r}."
            )
        # The standard pool is refused before it forks. Any other is refused by its first task.
        context = getattr(self.executor, "_mp_context", None)
        if context is not None and context.get_start_method() == "fork":
            raise ValueError(_FORKED)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()

    def bar(self, label: str | None, total: int) -> tqdm:
        return tqdm(desc=label, total=total, disable=not (self.progress_bar and label), leave=False)

    def map[Item, Result](
        self,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        label: str | None = None,
        on_steps: Callable[[int], Any] | None = None,
    ) -> list[Result]:
        """The task's result for each item. A `label` gets a bar that counts finished tasks.

        With `on_steps`, the tasks are chains, which all run at once so that they keep level.
        Ctrl-C does not wait for the tasks, which end by themselves at their next report.
        """
        if current_channel.get() is not None:
            return [task(item) for item in items]
        shared = lockstep.for_tasks(len(items)) if self.executor is None else None
        width = shared.width if shared else len(items) if on_steps else os.cpu_count()
        threads, stop = ThreadPoolExecutor(width), threading.Event()
        channels = [Channel(stop, on_steps, shared) for _ in items]
        futures: list[Future[Result]] = []

        def ended(_: Future[Result]) -> None:
            bar.update()
            if shared:
                shared.expect_fewer(1)

        with self.bar(label, len(items)) as bar:
            try:
                for item, channel in zip(items, channels, strict=True):
                    futures.append((self.executor or threads).submit(_run, task, item, channel))
                    futures[-1].add_done_callback(ended)
                return [future.result() for future in futures]
            except KeyboardInterrupt:
                # There is an entry for every item, also one that was not yet submitted.
                made = list(map(_made_by, futures, channels, strict=False))
                raise Interrupted(made + [None] * (len(items) - len(made))) from None
            finally:
                stop.set()
                for future in futures:
                    future.cancel()
                if shared:
                    shared.expect_fewer(len(items) - len(futures))
                threads.shutdown(wait=False)


def _made_by(future: Future[Any], channel: Channel) -> Any:
    return future.result() if future.done() and not future.exception() else channel.made()
