"""Fits what Slurm's PMIx server offers to the PMIx library that this process has loaded."""

import os
import re
from pathlib import Path

_MODES = "PMIX_SECURITY_MODE"


def drop_missing_munge() -> None:
    """Call this function after MPI's library is loaded, and before MPI starts.

    Slurm offers `munge,native`. The PMIx in pip's Open MPI has no munge, and would print two
    banners on every rank before it went on to the next mode.
    """
    modes = os.environ.get(_MODES, "").split(",")
    if "munge" not in modes or "native" not in modes:
        return
    maps = Path("/proc/self/maps").read_text(errors="replace")
    found = re.search(r"(?m) (/.*/libpmix[^/\n]*\.so[.\d]*)$", maps)
    if found and not has_munge(Path(found[1])):
        os.environ[_MODES] = ",".join(mode for mode in modes if mode != "munge")


def has_munge(library: Path) -> bool:
    """The mode is either a plug-in beside the library, or built into it."""
    is_plug_in = any(library.parent.glob("pmix/*psec_munge.so"))
    return is_plug_in or b"munge_encode" in library.read_bytes()
