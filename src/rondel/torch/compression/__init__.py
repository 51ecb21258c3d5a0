"""Gradient compression: fewer bytes travel, at some cost in precision.

To add a compressor, write one file here with a subclass of `Codec`, or of `GradientCompressor` if
its payload can be summed, and name it in `Compression`. `_error_feedback` keeps the state of any
such compressor, and `_work` carries its buckets.
"""

from typing import Any

import torch

from rondel import _pickles
from rondel.torch.compression._base import Codec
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
    """Horovod's base class. A subclass turns a tensor into a smaller one that can be summed."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Return the tensor that travels, and the context that `decompress` needs."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Tensors travel as they are."""

    _wire_dtype = ""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor


class FP16Compressor(Compressor):
    """Floats travel as float16."""

    _wire_dtype = "float16"

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(ctx)


class BF16Compressor(FP16Compressor):
    """Floats travel as bfloat16, which has the range of float32."""

    _wire_dtype = "bfloat16"

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.bfloat16() if tensor.is_floating_point() else tensor, tensor.dtype


class Compression:
    """The values of `compression=`.

    `none`, `fp16` and `bf16` serve any reduction. The others take options, as in
    `Compression.power_sgd(4)`, and serve only an optimizer.
    """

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


_pickles.publish(
    __name__, ["Codec", *(kind.__name__ for kind in vars(Compression).values() if callable(kind))]
)
