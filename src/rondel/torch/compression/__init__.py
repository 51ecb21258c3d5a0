"""How tensors are made smaller for the journey."""

from typing import Any

import torch

from rondel import _pickles
from rondel.torch.compression._base import Codec, Method
from rondel.torch.compression._dgc import Dgc
from rondel.torch.compression._int8 import Int8
from rondel.torch.compression._power_sgd import PowerSgd
from rondel.torch.compression._qsgd import Qsgd
from rondel.torch.compression._random_k import RandomK
from rondel.torch.compression._sign import Sign
from rondel.torch.compression._terngrad import TernGrad
from rondel.torch.compression._top_k import TopK

__all__ = [
    "BF16Compressor",
    "Codec",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "NoneCompressor",
]


class Compressor:
    """A subclass turns a tensor into one that can be summed in its place, and back."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Returns what travels, and whatever `decompress` needs to know."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        raise NotImplementedError


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor


class FP16Compressor(Compressor):
    """Floats travel as float16."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(ctx)


class BF16Compressor(FP16Compressor):
    """Floats travel as bfloat16, which has the range of float32."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.bfloat16() if tensor.is_floating_point() else tensor, tensor.dtype


class Compression:
    """The first three serve any reduction. The others are called, and serve an optimizer."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8
    sign = Sign
    qsgd = Qsgd
    terngrad = TernGrad
    top_k = TopK
    dgc = Dgc
    random_k = RandomK
    power_sgd = PowerSgd


_STATEFUL = Dgc, Int8, PowerSgd, Qsgd, RandomK, Sign, TernGrad, TopK
_WIRES = (NoneCompressor, ""), (FP16Compressor, "float16"), (BF16Compressor, "bfloat16")


def _made(compression: Any) -> Any:
    """The class of a compressor that keeps state stands for one with its defaults."""
    is_class = isinstance(compression, type) and issubclass(compression, Method)
    return compression() if is_class else compression


def _wire_of(compression: Any) -> str | None:
    """The dtype that the core converts to by itself, or `None` for a user's compressor."""
    for known, wire in _WIRES:
        if compression is known or type(compression) is known:
            return wire
    if isinstance(_made(compression), Method):
        raise ValueError(
            f"{_made(compression)} compresses an optimizer's gradients, step after step. A single "
            "call takes Compression.fp16 or bf16, or a class with compress and decompress."
        )
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be one of Compression's, a Codec, or have the methods compress and "
            f"decompress, but is {compression!r}"
        )
    return None


_pickles.publish(__name__, ["Codec", *(kind.__name__ for kind in _STATEFUL)])
