"""Names the extra that brings a framework or a trainer's library, where that is missing."""

import importlib.util


def require(extra: str, *modules: str) -> None:
    """Raise if a module that `rondel.EXTRA` needs is not installed."""
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise ModuleNotFoundError(
            f"rondel.{extra} needs {' and '.join(missing)}. Run "
            f'`pip install ".[{extra}]"` in a clone of Rondel, or '
            f"`pip install {' '.join(missing)}`.",
            name=missing[0],
        )
