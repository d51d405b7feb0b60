"""Where tasks run, how they show progress, and how Ctrl-C stops them."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tqdm.auto import tqdm

from genbayes._sampling.numerics import numerics

Item = TypeVar("Item")
Result = TypeVar("Result")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, carrying whatever had been made by then."""

    def __init__(self, made: Any = None) -> None:
        super().__init__()
        self.made = made


class _Supervision(threading.local):
    stop: threading.Event | None = None
    on_steps: Callable[[int], Any] | None = None


_current = _Supervision()


def report_steps(count: int) -> bool:
    """Tell the progress bar, if any, and return whether the task should stop."""
    if _current.on_steps:
        _current.on_steps(count)
    return _current.stop is not None and _current.stop.is_set()


def _in_float64(task: Callable[[Item], Result], item: Item) -> Result:
    with numerics():
        return task(item)


def in_background(task: Callable[[Item], Any], item: Item) -> None:
    """Start a task whose only use is to fill a cache. Whoever needs it meets any error again."""
    threads = ThreadPoolExecutor(1)
    threads.submit(_in_float64, task, item)
    threads.shutdown(wait=False)


@dataclass(frozen=True)
class Workers:
    """Threads that share one compiled sampler, or the user's executor."""

    executor: Executor | None = None
    progress_bar: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, ()

    def bar(self, label: str | None, total: int) -> tqdm:
        return tqdm(desc=label, total=total, disable=not (self.progress_bar and label), leave=False)

    def map(
        self,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        *,
        label: str | None = None,
        on_steps: Callable[[int], Any] | None = None,
    ) -> list[Result]:
        """The task's result for each item. A `label` gets a bar that counts finished tasks.

        With `on_steps`, the tasks are chains, which all run at once so that they keep level.
        """
        if _current.stop is not None:
            return [task(item) for item in items]
        stop = threading.Event()

        def supervised(item: Item) -> Result:
            _current.stop, _current.on_steps = stop, on_steps
            return _in_float64(task, item)

        count = len(items) if on_steps else os.cpu_count()
        with ThreadPoolExecutor(count) as threads, self.bar(label, len(items)) as bar:
            pool: Executor = threads
            run: Callable[[Item], Any] = supervised
            if self.executor is not None:
                pool, run = self.executor, partial(_in_float64, task)
            futures: list[Future[Result]] = []
            try:
                for item in items:
                    futures.append(pool.submit(run, item))
                    futures[-1].add_done_callback(lambda _: bar.update())
                return [future.result() for future in futures]
            except BaseException as error:
                stop.set()
                for future in futures:
                    future.cancel()
                if isinstance(error, KeyboardInterrupt) and self.executor is None:
                    raise Interrupted([_made_by(future) for future in futures]) from None
                raise


def _made_by(future: Future[Any]) -> Any:
    if future.cancelled():
        return None
    error = future.exception()
    return future.result() if error is None else getattr(error, "made", None)
