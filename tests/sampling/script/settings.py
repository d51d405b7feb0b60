"""A user's module, whose globals `main.py` changes."""

import threading

import numpy as np

LOCK = threading.Lock()
OFFSETS = np.zeros(4)
OPTIONS = {"gain": 1.0}
SCALE = 1.0


def shifted(y):
    with LOCK:
        return OPTIONS["gain"] * y + OFFSETS
