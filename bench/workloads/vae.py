"""The decoder of a VAE for images has most of its memory in its last and largest level."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

LATENT_CHANNELS = 4
GROUPS = 8


def _normalised_convolution(channels_in: int, channels_out: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(GROUPS, channels_in), nn.SiLU(), nn.Conv2d(channels_in, channels_out, 3, padding=1)
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _normalised_convolution(width, width), _normalised_convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x))


class Upsample(nn.Module):
    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(channels_in, channels_out, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolution(F.interpolate(x, scale_factor=2))


class Decoder(nn.Module):
    """It has a level for each width, and each level doubles the resolution of the one before."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Conv2d(LATENT_CHANNELS, widths[0], 3, padding=1)
        self.blocks = nn.Sequential(Residual(widths[0]))
        for wide, narrow in pairwise(widths):
            self.blocks.extend([Upsample(wide, narrow), Residual(narrow)])
        self.blocks.append(_normalised_convolution(widths[-1], 3))

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        return F.mse_loss(self.blocks(self.stem(latents)), labels)
