"""Random stacks of convolutions, pools, pads, resizes and norms, in one, two or three spatial dimensions."""

import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS = 8


def _convolution(rng, dims, transposed=False):
    """Return a convolution whose options differ between dimensions, so that a rule which mixes those up fails."""

    def each(*choices):
        return [rng.choice(choices) for _ in range(dims)]

    stride, kernel, dilation = each(1, 1, 2, 2, 3), each(1, 2, 3, 3, 4), each(1, 1, 2)
    padding = [rng.randint(0, d * (k - 1) // 2 + (not transposed)) for k, d in zip(kernel, dilation)]
    stride[1:] = [1] * (dims - 1)
    options = {"output_padding": [rng.randrange(s) for s in stride]} if transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    options |= {"dilation": dilation, "groups": rng.choice([1, 2, CHANNELS]), "bias": rng.random() < 0.7}
    return kind(CHANNELS, CHANNELS, kernel, stride, padding, **options)


def _resize(rng, dims):
    mode = rng.choice(["nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[dims - 1]])
    options = {"align_corners": rng.random() < 0.5} if "linear" in mode else {}
    return partial(
        F.interpolate, scale_factor=(rng.choice([2, 2, 3, 1.5, 0.5]), *[1] * (dims - 1)), mode=mode, **options
    )


def _pad(rng, dims):
    mode = rng.choice(["constant", "constant", "reflect", "replicate"])
    widths = [0, 0] * (dims - 1) + [rng.randint(0, 3), rng.randint(0, 3)]
    return partial(F.pad, pad=widths, mode=mode, value=0.5 if mode == "constant" else None)


def _pool(rng, dims):
    kernel, stride = ([rng.choice([2, 3]), *rng.choices([1, 2], k=dims - 1)] for _ in range(2))
    return partial(getattr(F, f"{rng.choice(['avg', 'max'])}_pool{dims}d"), kernel_size=kernel, stride=stride)


def _crop(rng, dims):
    start, end = rng.randint(0, 2), rng.choice([None, -1, -3])
    return lambda x: x[:, :, start:end].sin()


class _Residual(nn.Module):
    def __init__(self, rng, dims):
        super().__init__()
        self.convolution = getattr(nn, f"Conv{dims}d")(
            CHANNELS, CHANNELS, 3, padding="same", dilation=rng.randint(1, 3)
        )

    def forward(self, x):
        return x + self.convolution(x.relu())


LAYERS = [
    _convolution,
    _convolution,
    partial(_convolution, transposed=True),
    _resize,
    _pad,
    _pool,
    _crop,
    _Residual,
    lambda rng, dims: nn.GroupNorm(2, CHANNELS),
    lambda rng, dims: getattr(nn, f"InstanceNorm{dims}d")(CHANNELS, affine=True),
    lambda rng, dims: partial(F.normalize, dim=1),
    lambda rng, dims: nn.SiLU(),
    lambda rng, dims: partial(F.softmax, dim=1),
]
ENDS = [
    lambda x: x.square().mean(),
    lambda x: x.sin().sum(1),
    lambda x: x.logsumexp(1),
    lambda x: x.tanh().flatten(2).mean(2),
]


class Stack(nn.Module):
    """A random stack that widens one channel and ends in a narrow result. Its first spatial dimension is long."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        dims = rng.choice([1, 2, 2, 3])
        self.first = getattr(nn, f"Conv{dims}d")(1, CHANNELS, 3, padding=1)
        self.layers = [layer(rng, dims) for layer in rng.choices(LAYERS, k=rng.randint(2, 4))]
        self.owned = nn.ModuleList(layer for layer in self.layers if isinstance(layer, nn.Module))
        self.end = rng.choice(ENDS)
        shape = rng.choice([1, 1, 2]), 1, rng.randint(150, 200), *[13] * (dims - 1)
        self.input = torch.randn(shape, dtype=torch.float64, requires_grad=rng.random() < 0.7)
        self.double()

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.end(x)
