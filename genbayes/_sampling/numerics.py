"""The numerical settings under which every verb runs. None of them outlasts the verb."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import jax
from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)
_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@contextmanager
def numerics() -> Iterator[None]:
    """Double precision in this thread, and one BLAS thread until the last verb ends.

    BLAS threads spin after each small product, which halves the speed of the chains beside them.
    """
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        with jax.enable_x64():
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
