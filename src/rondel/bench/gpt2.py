"""GPT-2 small in plain torch, with tied output weights and without dropout."""

import torch
from torch import nn
from torch.nn.functional import linear, scaled_dot_product_attention

WIDTH = 768
HEADS = 12
POSITIONS = 1024


class Block(nn.Module):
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
    """Maps a batch of token sequences to one row of logits for each token."""

    def __init__(self, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm = nn.LayerNorm(WIDTH)
        # The token embedding also makes the logits, which torch's default of 1 would saturate.
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        states = self.blocks(self.tokens(tokens) + self.positions(positions))
        return linear(self.norm(states).flatten(0, 1), self.tokens.weight)
