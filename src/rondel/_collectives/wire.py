"""Finds the dtype in which a `compression` argument makes floats travel."""

from typing import Any


def wire_dtype(compression: Any) -> str | None:
    """Return the dtype that the core casts floats to, "" for no cast, or None for other classes.

    A subclass of `Compression.fp16` may compress in its own way, so the dtype is not inherited.
    """
    kind = compression if isinstance(compression, type) else type(compression)
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be one of Compression's, a Codec, or have the methods compress and "
            f"decompress, but is {compression!r}"
        )
    return vars(kind).get("_wire_dtype")
