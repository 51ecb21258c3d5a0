"""The program's threads, as the core asks about them."""

import sys
import threading
import traceback

_MOST_FRAMES, _MOST_THREADS = 12, 4


def is_pythons_thread() -> bool:
    own = threading.get_ident()
    return any(t.ident == own and not t.name.startswith("Dummy-") for t in threading.enumerate())


def describe() -> str:
    """Return the stacks of the main thread, and of others that the program's end waits for."""
    frames, text = sys._current_frames(), ""
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    for thread in threads[:_MOST_THREADS]:
        if (frame := frames.get(thread.ident or 0)) is not None:
            text += f"  in thread {thread.name}:\n" if text else ""
            text += "".join(traceback.format_stack(frame, _MOST_FRAMES))
    return (text or "  it has ended\n").encode(errors="backslashreplace").decode()
