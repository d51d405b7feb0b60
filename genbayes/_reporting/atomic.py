"""Writing a file so that a failure leaves the old one whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path to write to, which becomes `path` only if the block succeeds."""
    final = Path(path).expanduser().resolve()
    if final.is_dir():
        raise IsADirectoryError(f"{final} is a folder. Give the name of a file in it.")
    if not final.parent.is_dir():
        raise FileNotFoundError(f"The folder {final.parent} does not exist. Create it first.")
    # A rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=".genbayes-", dir=final.parent) as folder:
        draft = Path(folder, final.name)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file)
        except OSError as error:
            error.add_note(f"{final} is left as it was. Make room there, or give another path.")
            raise
        draft.replace(final)
