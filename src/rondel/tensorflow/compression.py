"""How floats travel: `Compression.none`, `fp16` or `bf16`."""

from rondel._frameworks.tensorflow import FRAMEWORK
from rondel._functional import compression

__all__ = ["Compression"]

Compression = compression.Compression(FRAMEWORK)
