"""Figures and names are formatted here, for the terminal and the page alike."""

from collections.abc import Sequence

from rondel._timeline.group_ids import FIRST_PAIR_ID
from rondel.report.trace import Series

_MOST_LISTED = 8


def printable(text: str, longest: int | None = None) -> str:
    """Escape whatever could steer a terminal, and cut the middle out of a long text."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if longest is None or len(text) <= longest:
        return text
    kept = (longest - 3) // 2
    return f"{text[:kept]}...{text[-kept:]}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.{2 if seconds < 100 else 0}f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.0f} us"


def size(count: float) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return f"{count:.0f} B"


def rate(bandwidth: float | None) -> str:
    if bandwidth is None:
        return "-"
    return f"{bandwidth / 1e9:.2f} GB/s" if bandwidth >= 1e9 else f"{bandwidth / 1e6:.1f} MB/s"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(noun: str, numbers: Sequence[object]) -> str:
    """Return a phrase such as "rank 3", or "ranks 1, 2 and 5"."""
    names = [str(number) for number in numbers[:_MOST_LISTED]]
    if len(numbers) > _MOST_LISTED:
        names.append(f"{len(numbers) - _MOST_LISTED} more")
    if len(names) == 1:
        return f"{noun} {names[0]}"
    return f"{noun}s {', '.join(names[:-1])} and {names[-1]}"


def title(series: Series) -> str:
    if series.bucket is not None:
        text = f"optimizer {series.optimizer}, bucket {series.bucket}"
    elif series.role:
        role = "late gradients" if series.role == "gradients" else printable(series.role, 16)
        text = f'{printable(series.kind, 16)} "{role} of optimizer {series.optimizer}"'
    elif series.name:
        text = f'{printable(series.kind, 16)} "{printable(series.name, 36)}"'
    else:
        text = printable(series.kind, 16) + (
            f" at {printable(series.line, 36)}" * bool(series.line)
        )
    if series.torch_group:
        return f"{text} (group {series.torch_group})"
    # A call between two ranks has them in its name, and the program never sees its process set.
    return f"{text} (set {series.process_set})" if 0 < series.process_set < FIRST_PAIR_ID else text
