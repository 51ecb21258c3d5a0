"""A command checks here for the packages that only Rondel's extras bring, before it starts work."""

import importlib.util
import sys

_DISTRIBUTIONS = {"sklearn": "scikit-learn"}


def advice(extra: str, *modules: str) -> str | None:
    """Return a line that says how to install those of `modules` that are missing, if any are."""
    missing = [_DISTRIBUTIONS.get(m, m) for m in modules if not importlib.util.find_spec(m)]
    if not missing:
        return None
    return (
        f"{' and '.join(missing)} {'are' if missing[1:] else 'is'} not installed. Run "
        f'`pip install ".[{extra}]"` in a clone of Rondel, or `pip install {" ".join(missing)}`.'
    )


def require(extra: str, *modules: str) -> None:
    """End `rondel EXTRA`, the command for which the extra is named, if a module is missing."""
    if problem := advice(extra, *modules):
        sys.exit(f"rondel {extra}: error: {problem}")
