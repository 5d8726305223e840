"""A U-Net's skips keep early activations in use until the end of the forward."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

COLOURS = 3
CONVOLUTIONS = {2: nn.Conv2d, 3: nn.Conv3d}
POOLS = {2: F.avg_pool2d, 3: F.avg_pool3d}


class Stage(nn.Module):
    """A stage has two normalised convolutions."""

    def __init__(self, channels_in: int, channels_out: int, dims: int) -> None:
        super().__init__()
        self.first = CONVOLUTIONS[dims](channels_in, channels_out, 3, padding=1)
        self.first_norm = nn.GroupNorm(4, channels_out)
        self.second = CONVOLUTIONS[dims](channels_out, channels_out, 3, padding=1)
        self.second_norm = nn.GroupNorm(4, channels_out)

    def forward(self, x: Tensor) -> Tensor:
        x = F.silu(self.first_norm(self.first(x)))
        return F.silu(self.second_norm(self.second(x)))


class UpStage(Stage):
    """This stage doubles the resolution and joins a skip first."""

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return super().forward(torch.cat([F.interpolate(x, scale_factor=2), skip], dim=1))


class UNet(nn.Module):
    """The network predicts an image from an image, or a volume from a volume, with a level for each width."""

    def __init__(self, widths: Sequence[int], dims: int = 2) -> None:
        super().__init__()
        self.pool = POOLS[dims]
        self.stem = Stage(COLOURS, widths[0], dims)
        self.down = nn.ModuleList(Stage(narrow, wide, dims) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(UpStage(wide + narrow, narrow, dims) for wide, narrow in pairwise(widths[::-1]))
        self.head = CONVOLUTIONS[dims](widths[0], COLOURS, 1)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x, skips = self.stem(pixel_values), []
        for stage in self.down:
            skips.append(x)
            x = stage(self.pool(x, 2))
        for stage in self.up:
            x = stage(x, skips.pop())
        prediction = self.head(x)
        return {"loss": F.mse_loss(prediction, labels), "prediction": prediction}
