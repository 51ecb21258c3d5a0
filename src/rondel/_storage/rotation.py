"""Makes way for a job's log or trace, and loses none of an earlier job's."""

import itertools
import os
from pathlib import Path


def set_aside(path: Path) -> None:
    """Rename the file to its first free number. A link is the user's, and stays."""
    if path.is_file() and not path.is_symlink() and path.stat().st_size:
        names = (f"{path}.{number}" for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))
