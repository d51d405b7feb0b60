"""Running a measurement in a process of its own, so that nothing is compiled beforehand."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor


def fresh(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def timed(function, *args, **kwargs):
    """The seconds that a call takes, and its result."""
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - began, result
