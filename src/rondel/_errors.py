"""Errors of a job. A bad argument is a plain `ValueError` or `TypeError`, on its own rank."""


class RondelError(RuntimeError):
    """Communication failed, or cannot start."""


class MismatchError(RondelError):
    """Ranks disagree. No data has been changed, and the job can go on."""


class PeerError(RondelError):
    """A rank that the call needs is gone.

    Attributes:
        exit_status: The status with which that rank's program has failed, or 0 if it has not
            failed or the status is unknown.
    """

    missing_rank: int | None = None
    """If needed ranks have left the job without making the call, the first is named here."""
    exit_status = 0


class StallError(RondelError):
    """A rank answers, but has not made a call within `RONDEL_TIMEOUT` or torch's `timeout`."""


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed. `commit()` raises this error for `@run`."""

    __module__ = "rondel.common.exceptions"

    def __init__(self, skip_sync: bool) -> None:  # noqa: FBT001
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class MissingLibrary(Exception):
    """A shared library cannot be loaded. The message holds the loader's own words."""


HorovodInternalError = RondelError
