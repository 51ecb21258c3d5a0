"""Horovod's exceptions."""

from rondel._errors import HorovodInternalError, HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]


class HorovodVersionMismatchError(ImportError):
    """Horovod raises this error if it was built for another torch. Rondel never raises it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"built for {name} {installed_version}, but this is {version}")
        self.name, self.version, self.installed_version = name, version, installed_version
