"""Writes to the launcher's own streams. A full disk behind one of them never ends the job."""

import contextlib
import io
import os
import select
import sys
from collections.abc import Sequence

_warned: set[str] = set()


def say(text: str, stream: str = "stderr", *, prefix: str = "rondel run: ") -> None:
    write(stream, os.fsencode(f"{prefix}{text}\n"))


def warn_of_no_effect(given: Sequence[str]) -> None:
    if given:
        verb = "has" if len(given) == 1 else "have"
        say(f"{', '.join(given)} {verb} no effect.", prefix="Rondel: ")


def warn_of_lost_output(name: str, error: OSError, stream: str = "stderr") -> None:
    if name not in _warned:
        _warned.add(name)
        remedy = "that log misses its lines until you make room or repair it"
        say(f"cannot write to {name}: {error.strerror}. The job goes on, but {remedy}.", stream)


def write(stream: str, data: bytes) -> None:
    """Write to stdout or stderr. Only a closed pipe raises: that is how `| head` ends a job."""
    file = getattr(sys, stream)
    if file is None or not data:
        return
    try:
        file.flush()
        if not hasattr(file, "buffer"):  # A notebook's stream takes only text.
            file.write(data.decode(errors="replace"))
        elif isinstance(raw := getattr(file.buffer, "raw", file.buffer), io.FileIO):
            # Bytes that stayed in Python's buffer would fail again at exit, and change the status.
            while data:
                if (count := raw.write(data)) is None:  # The stream is set not to block.
                    select.select([], [raw], [])
                data = data[count or 0 :]
        else:
            file.buffer.write(data)
        file.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        name = f"the launcher's {stream}"
        with contextlib.suppress(OSError):
            name += f", {os.readlink(f'/proc/self/fd/{file.fileno()}')}"
        warn_of_lost_output(name, error, "stdout" if stream == "stderr" else "stderr")
