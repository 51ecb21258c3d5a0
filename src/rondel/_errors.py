"""Errors of a job. A bad argument is a plain `ValueError` or `TypeError`, on its own rank."""


class RondelError(RuntimeError):
    """Communication failed, or cannot start."""

    __module__ = "rondel"


class MismatchError(RondelError):
    """Ranks disagree. No data has been changed, and the job can go on."""

    __module__ = "rondel"


class PeerError(RondelError):
    """A rank that the call needs is gone."""

    __module__ = "rondel"


class StallError(RondelError):
    """A rank answers, but has not made a call within `RONDEL_TIMEOUT`."""

    __module__ = "rondel"


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed. `commit()` raises it, for `@run` to catch."""

    __module__ = "rondel.common.exceptions"

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


HorovodInternalError = RondelError
