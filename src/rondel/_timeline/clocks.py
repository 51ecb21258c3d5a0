"""A rank's clock is aligned with rank 0's by the operations that both took part in.

No rank sees an agreement before every rank has made its offer. That bounds the offset from both
sides, and within the bounds all ranks see an agreement at nearly the same moment.
"""

import statistics
from collections.abc import Sequence

Agreement = tuple[int, int]
"""An agreement holds the nanoseconds at which a rank offered a call and saw the ranks agree."""

_NOISE = 100_000


def offset(guess: int, pairs: Sequence[tuple[Agreement, Agreement]], *, is_trusted: bool) -> int:
    """Return what to add to a rank's times. Each pair is one operation there and on rank 0.

    `guess` is kept if it is near the estimate, so that a trace does not jitter. A trusted guess is
    kept if it is within the bounds at all.
    """
    if not pairs:
        return guess
    bounds = [(first[0] - own[1], first[1] - own[0], first[1] - own[1]) for own, first in pairs]
    least, most = max(bound[0] for bound in bounds), min(bound[1] for bound in bounds)
    # A rank that has waited long sleeps, and is late to see the agreement.
    bounds.sort(key=lambda bound: bound[1] - bound[0])
    estimate = statistics.median_low(bound[2] for bound in bounds[: (len(bounds) + 1) // 2])
    if least <= guess <= most and (is_trusted or abs(guess - estimate) <= _NOISE):
        return guess
    return min(max(estimate, least), most)
