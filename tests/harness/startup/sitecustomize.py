"""Every Python that a test's job starts runs this file first.

Ranks share one output, and `print` and tracebacks write a line in pieces, so another rank's text
could land inside the line. Here the pieces wait until one of them ends a line, or until a flush.
"""

import os
import sys


def _write_whole_lines(stream):
    stream.reconfigure(write_through=False, line_buffering=False)
    hold, flush = stream.write, stream.flush

    def write(text):
        length = hold(text)
        if text.endswith("\n"):
            flush()
        return length

    stream.write = write


for _stream in filter(None, (sys.stdout, sys.stderr)):
    # A stream that buffers blocks stays as it is, so that a test still sees output come late.
    if _stream.write_through or _stream.line_buffering:
        _write_whole_lines(_stream)

if os.environ.get("TESTS_HIDE_MPI4PY"):
    sys.modules["mpi4py"] = None
