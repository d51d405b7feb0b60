"""`load`: a saved fit."""

import os
from pathlib import Path

from genbayes._fit import Fit
from genbayes._reporting.storage import netcdf


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a file that `fit.save` wrote. It holds no code, and reading it runs none.

    The fit gives the same draws, selection, summary, notices, plots and report as when it was
    saved. It has no model, so `predict`, `gb.loo`, `gb.compare` and pointwise values refuse.

    Raises
    ------
    ValueError
        If the file is truncated, damaged or edited, was not written by `fit.save`, or is in a
        newer format.
    """
    return Fit(netcdf.read(Path(path).expanduser()))
