"""The model that `check` watches."""

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.norm(x)).relu())


def build() -> tuple[nn.Module, tuple[Tensor]]:
    model = nn.Sequential(*(Block(4096) for _ in range(4))).bfloat16()
    return model, (torch.randn(8192, 4096, dtype=torch.bfloat16),)
