"""GPT-2 small and ResNet-50, in plain torch and without dropout."""

import torch
from torch import nn
from torch.nn.functional import linear, scaled_dot_product_attention

WIDTH = 768
HEADS = 12
POSITIONS = 1024
CLASSES = 1000


class _DecoderBlock(nn.Module):
    """Causal attention and a two-layer perceptron, each behind a layer norm."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        packed = self.query_key_value(self.attention_norm(states))
        query, key, value = packed.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.projection(attended.transpose(1, 2).flatten(2))
        return states + self.perceptron(states)


class GPT2(nn.Module):
    """GPT-2 with tied output weights, which gives one row of logits for each token of a batch."""

    def __init__(self, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.Sequential(*(_DecoderBlock() for _ in range(layers)))
        self.norm = nn.LayerNorm(WIDTH)
        # The token embedding also makes the logits, which torch's default of 1 would saturate.
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        states = self.blocks(self.tokens(tokens) + self.positions(positions))
        return linear(self.norm(states).flatten(0, 1), self.tokens.weight)


def resnet50() -> nn.Module:
    """Build ResNet-50 (He et al., 2015), with the stride in each 3x3 convolution."""
    layers = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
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
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1),
        )
        projects = channels != 4 * width or stride != 1
        self.shortcut = _convolution(channels, 4 * width, 1, stride) if projects else nn.Identity()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (self.residual(images) + self.shortcut(images)).relu_()


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )
