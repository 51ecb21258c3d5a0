"""A rank's notices to the user."""

import sys


def show(notice: str) -> None:
    """Write a line to the standard error, which torchrun's ranks share with no buffer.

    The line and its end go in one write, so that no other rank's text lands between them.
    """
    print(f"{notice}\n", end="", file=sys.stderr)
