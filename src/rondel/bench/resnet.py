"""ResNet-50 (He et al., 2015) with the stride in each 3x3 convolution: 25,557,032 parameters."""

import torch
from torch import nn

CLASSES = 1000


def resnet50() -> nn.Module:
    layers: list[nn.Module] = [_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks, stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            layers.append(_Bottleneck(channels, width, stride if block == 0 else 1))
            channels = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(*layers, *head)


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _convolution(channels, width, 1),
            nn.ReLU(True),
            _convolution(width, width, 3, stride),
            nn.ReLU(True),
            _convolution(width, 4 * width, 1),
        )
        same_shape = channels == 4 * width and stride == 1
        self.shortcut = (
            nn.Identity() if same_shape else _convolution(channels, 4 * width, 1, stride)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (self.residual(images) + self.shortcut(images)).relu_()


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )
