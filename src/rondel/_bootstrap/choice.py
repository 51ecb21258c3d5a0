"""This module picks the way in which this process meets its peers."""

import os

from rondel._bootstrap import launchers, mpi
from rondel._bootstrap.protocol import SINGLE, Bootstrap


def start() -> Bootstrap:
    """Return the bootstrap of all the launcher's ranks. Later calls return the same object."""
    launchers.refuse_to_share_a_rank(os.environ)
    launched = launchers.launched_size(os.environ)
    has_peers = launched[1] > 1 if launched else launchers.launched_rank(os.environ) is not None
    if has_peers:
        launchers.reserve_rank()
    if has_peers or mpi.is_loaded():
        return mpi.start()
    why = f"{launched[0]} started only this one" if launched else "no MPI launcher started it"
    launchers.refuse_to_be_alone(os.environ, why)
    return SINGLE
