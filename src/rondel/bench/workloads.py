"""Models with a batch of random data, drawn from torch's generator: seed it by rank.

None uses dropout, so that replicas which communicate in different ways can be compared afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from rondel.bench import resnet
from rondel.bench.gpt2 import GPT2, POSITIONS


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def wide(batch_size: int = 32) -> Workload:
    """25 M parameters in 12 tensors, and little arithmetic: a test of bandwidth."""
    layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return _regression(layers, batch_size, 2048)


def many(batch_size: int = 32) -> Workload:
    """600 small tensors: a test of the cost for each tensor."""
    layers = [layer for _ in range(150) for layer in (nn.Linear(64, 64), nn.LayerNorm(64))]
    return _regression(layers, batch_size, 64)


def transformer(batch_size: int = 4, length: int = 64) -> Workload:
    """Six encoder layers of width 384 and a vocabulary of 8,192: 17 M parameters."""
    vocabulary, width = 8192, 384
    layers = [
        nn.TransformerEncoderLayer(width, 6, 4 * width, dropout=0.0, batch_first=True)
        for _ in range(6)
    ]
    model = nn.Sequential(
        nn.Embedding(vocabulary, width), *layers, nn.Linear(width, vocabulary), nn.Flatten(0, 1)
    )
    tokens, targets = torch.randint(vocabulary, (2, batch_size, length))
    return Workload(model, tokens, targets.flatten(), cross_entropy)


def resnet50(batch_size: int, image_size: int) -> Workload:
    images = torch.randn(batch_size, 3, image_size, image_size)
    labels = torch.randint(resnet.CLASSES, (batch_size,))
    return Workload(resnet.resnet50(), images, labels, cross_entropy)


def gpt2(batch_size: int, length: int, *, layers: int = 12, vocabulary: int = 50257) -> Workload:
    """GPT-2 small: 124 M parameters, of which 39 M are in the tied embedding."""
    if not 1 <= length <= POSITIONS:
        raise ValueError(f"GPT-2 takes sequences of 1 to {POSITIONS} tokens, got length={length}.")
    tokens, targets = torch.randint(vocabulary, (2, batch_size, length))
    return Workload(GPT2(layers, vocabulary), tokens, targets.flatten(), cross_entropy)


def _regression(layers: Sequence[nn.Module], batch_size: int, width: int) -> Workload:
    inputs, targets = torch.randn(2, batch_size, width)
    return Workload(nn.Sequential(*layers), inputs, targets, mse_loss)
