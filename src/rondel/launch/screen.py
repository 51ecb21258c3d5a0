"""Writes to the launcher's own streams. A full disk behind one of them never ends the job."""

import contextlib
import io
import os
import select
import sys

_reported: set[tuple[str, str]] = set()


def say(text: str) -> None:
    print_line(f"rondel run: {text}")


def print_line(text: str, stream: str = "stderr") -> None:
    show(stream, os.fsencode(f"{text}\n"))


def show(stream: str, data: bytes) -> None:
    """Only a closed pipe raises, since that is how `| head` asks for the job's end."""
    try:
        _write(stream, data)
    except BrokenPipeError:
        raise
    except OSError as error:
        name = f"the launcher's {stream}"
        with contextlib.suppress(OSError):
            name += f", {os.readlink(f'/proc/self/fd/{getattr(sys, stream).fileno()}')}"
        if (stream, name) not in _reported:
            _reported.add((stream, name))
            other = "stdout" if stream == "stderr" else "stderr"
            print_line(f"rondel run: {loss(name, error)}", other)


def loss(name: object, error: OSError) -> str:
    return (
        f"cannot write to {name}: {error.strerror}. The job goes on, but that log misses its lines "
        "until you make room or repair it."
    )


def _write(stream: str, data: bytes) -> None:
    screen = getattr(sys, stream)
    if screen is None or not data:
        return
    screen.flush()
    if not hasattr(screen, "buffer"):  # A notebook's stream takes only text.
        screen.write(data.decode(errors="replace"))
    elif isinstance(raw := getattr(screen.buffer, "raw", screen.buffer), io.FileIO):
        # Bytes that stayed in Python's buffer would fail again at exit, and change the status.
        while data:
            if (count := raw.write(data)) is None:  # The stream is set not to block.
                select.select([], [raw], [])
            data = data[count or 0 :]
    else:
        screen.buffer.write(data)
    screen.flush()
