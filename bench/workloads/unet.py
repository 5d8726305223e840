"""A U-Net, whose skips keep early activations in use until the end of the forward."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

COLOURS = 3


class Stage(nn.Module):
    """Two normalised convolutions."""

    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels_in, channels_out, 3, padding=1)
        self.first_norm = nn.GroupNorm(4, channels_out)
        self.second = nn.Conv2d(channels_out, channels_out, 3, padding=1)
        self.second_norm = nn.GroupNorm(4, channels_out)

    def forward(self, x: Tensor) -> Tensor:
        x = F.silu(self.first_norm(self.first(x)))
        return F.silu(self.second_norm(self.second(x)))


class UpStage(Stage):
    """Doubles the resolution and joins a skip first."""

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return super().forward(torch.cat([F.interpolate(x, scale_factor=2), skip], dim=1))


class UNet(nn.Module):
    """Predicts an image from an image, with a level for each width."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = Stage(COLOURS, widths[0])
        self.down = nn.ModuleList(Stage(narrow, wide) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(UpStage(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], COLOURS, 1)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x, skips = self.stem(pixel_values), []
        for stage in self.down:
            skips.append(x)
            x = stage(F.avg_pool2d(x, 2))
        for stage in self.up:
            x = stage(x, skips.pop())
        prediction = self.head(x)
        return {"loss": F.mse_loss(prediction, labels), "prediction": prediction}
