"""Grouping of rows, without a Python loop over millions of them."""

import numpy as np

from rondel.report.trace import Integers


def runs(*columns: Integers) -> tuple[Integers, Integers]:
    """The first row and the length of each run of rows that are equal in all the columns."""
    is_first = np.arange(len(columns[0])) == 0
    for column in columns:
        is_first[1:] |= column[1:] != column[:-1]
    firsts = np.flatnonzero(is_first)
    return firsts, np.diff(np.append(firsts, len(is_first)))
