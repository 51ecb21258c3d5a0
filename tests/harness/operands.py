"""The kernels' codes, and operands that try their edges."""

import numpy as np
import torch

# In the order of csrc/device/kernel.hpp.
CONVERT, SUM, MEAN, MIN, MAX, PRODUCT = range(6)
INTEGERS = [getattr(torch, f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("u", "")]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TYPES = [*INTEGERS, "int128", *FLOATS]


def any_bits(dtype, count, seed):
    """Random bit patterns: floats of every magnitude, with subnormals, infinities and NaNs."""
    raw = np.random.default_rng(seed).integers(256, size=count * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(raw).view(dtype)


def operands(dtype):
    limits = torch.finfo(dtype)
    edges = [0.0, -0.0, 1.0, -1.0, limits.max, limits.min, limits.tiny * limits.eps]
    pairs = torch.cartesian_prod(
        *[torch.tensor([*edges, np.inf, -np.inf, np.nan], dtype=dtype, device="cpu")] * 2
    )
    ordinary = torch.randn(2, 3001, device="cpu", generator=torch.Generator().manual_seed(0)).to(
        dtype
    )
    return [torch.cat([pairs[:, i], ordinary[i], any_bits(dtype, 20_000, i)]) for i in (0, 1)]
