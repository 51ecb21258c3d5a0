"""Models with a batch of random data, drawn from torch's generator, which each rank must seed.

No model uses dropout, so that replicas which communicate in different ways can be compared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from rondel.bench.training import models
from rondel.bench.training.models import GPT2, POSITIONS

_STACK_WIDTH = 2048
PARAMETERS_IN_A_STACK_LAYER = _STACK_WIDTH * (_STACK_WIDTH + 1)


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

    def to(self, device: torch.device) -> "Workload":
        inputs, targets = self.inputs.to(device), self.targets.to(device)
        return Workload(self.model.to(device), inputs, targets, self.loss)

    def step(self, replica: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Train on the batch once. `replica` is the model, a copy of it, or a wrapper of either."""
        optimizer.zero_grad()
        self.loss(replica(self.inputs), self.targets).backward()
        optimizer.step()


def wide(batch_size: int = 32) -> Workload:
    """Build a test of bandwidth: 25 M parameters in 12 tensors, with little arithmetic."""
    layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return _regression(layers, batch_size, 2048)


def many(batch_size: int = 32) -> Workload:
    """Build a test of the cost for each tensor: 600 small tensors."""
    layers = [layer for _ in range(150) for layer in (nn.Linear(64, 64), nn.LayerNorm(64))]
    return _regression(layers, batch_size, 64)


def transformer(batch_size: int = 4, length: int = 64) -> Workload:
    """Build six encoder layers of width 384 and a vocabulary of 8,192: 17 M parameters."""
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
    labels = torch.randint(models.CLASSES, (batch_size,))
    return Workload(models.resnet50(), images, labels, cross_entropy)


def gpt2(batch_size: int, length: int, *, layers: int = 12, vocabulary: int = 50257) -> Workload:
    """Build GPT-2 small: 124 M parameters, of which 39 M are in the tied embedding."""
    if not 1 <= length <= POSITIONS:
        raise ValueError(f"GPT-2 takes sequences of 1 to {POSITIONS} tokens, got length={length}.")
    tokens, targets = torch.randint(vocabulary, (2, batch_size, length))
    return Workload(GPT2(layers, vocabulary), tokens, targets.flatten(), cross_entropy)


def stack(layers: int, device: torch.device, *, on_meta: bool = False) -> Workload:
    """Build equal linear layers, whose activations take next to no memory, on the device itself."""
    with torch.device("meta") if on_meta else device:
        linear = [nn.Linear(_STACK_WIDTH, _STACK_WIDTH) for _ in range(layers)]
    with device:
        return _regression(linear, 4, _STACK_WIDTH)


def layers_in_stack(millions: int) -> int:
    """Return the number of layers that gives a stack about so many millions of parameters."""
    return max(1, round(millions * 1e6 / _STACK_WIDTH**2))


def _regression(layers: Sequence[nn.Module], batch_size: int, width: int) -> Workload:
    inputs, targets = torch.randn(2, batch_size, width)
    return Workload(nn.Sequential(*layers), inputs, targets, mse_loss)
