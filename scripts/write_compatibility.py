"""Write the table of options that do not combine into docs/training.md. `make docs` runs this."""

import re
from pathlib import Path

from rondel.torch._optimizer.compatibility import CAPTURE, FEATURES, JOIN, conflict

PAGE = Path(__file__).resolve().parents[1] / "docs/training.md"
BETWEEN_MARKS = r"(?s)(?<=<!-- compatibility -->\n).*(?=<!-- /compatibility -->)"


def table() -> str:
    """Return a numbered row for each feature, with the numbers of those that it conflicts with."""
    features = [*FEATURES, JOIN, CAPTURE]
    rows = ["| | Option | Is refused with |", "|--:|---|---|"]
    for number, feature in enumerate(features, 1):
        others = (n for n, other in enumerate(features, 1) if conflict(feature, other))
        rows.append(f"| {number} | `{feature.name}` | {', '.join(map(str, others))} |")
    return "\n".join(rows) + "\n"


def page() -> str:
    return re.sub(BETWEEN_MARKS, table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
