"""Random training programs, written out as Python so that a failing one can be read and run. A seed names one."""

import math
import random
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES = 16, 2100
SLOTS = 6  # `bank` has this many slots, each as large as a value.
FEW_ROWS, ROWS_THAT_TILE, ROWS_THAT_OFFLOAD = 48, 160, 1024

# Each expression takes and gives (rows, WIDTH). `a` is the latest value, `b` is any earlier one, and `i` picks a shared
# weight.
PRODUCTS = ["F.linear({a}, w[{i}], bias[{i}]).tanh()", "F.gelu({a} @ w[{i}].t())", "{b} + F.silu({a} @ w[{i}])"]
POINTWISE = ["{a} + {b}", "{a} * {b}.sigmoid()", "{a}.sin()", "{a}.softmax(-1) + {b}", "{a}.cumsum(1) / 4"]
VIEWS = [
    "{a}.t().contiguous().t()",
    "{a}.unflatten(1, (4, 4)).transpose(1, 2).flatten(1)",
    "{a}[:, 3:4].expand(-1, 16)",
    "{a}[:, ::2].repeat(1, 2) * {b}",
    "{a}.detach() * {b} + {a}",
]
IN_PLACE = [
    "({a} + {b}).relu_()",
    "double_odd_columns_({a} + 1)",
    "({a} * 0.5).add_({b}).tanh_()",
    "track_({a}, centre)",
    "({a} - centre).cos()",
    "({a} * mask.mul_(0.9).cos()).sin()",
    "({a} + mask).sin()",
]
SEVERAL_RESULTS = [
    "torch.cat({a}.chunk(2, 1)[::-1], 1)",
    "{a} * torch.stack(torch.var_mean({b}.float(), 1, keepdim=True)).sum(0).tanh()",
    "{a}.sort(1).values",
    "{a} + {b}.max(1, keepdim=True).values",
    "{a} - {b}.amax(1, keepdim=True)",
    "{a}.scatter(1, {b}.topk(2).indices, 0.0)",
    "attend({a}, {b}, 0.0)",
]
RANDOM = [
    "F.dropout({a}, 0.3)",
    "F.dropout({a} + {b}, 0.2, inplace=True)",
    "{a} * torch.rand_like({a})",
    "{b} + {a} * {a}.new_empty({a}.shape[0], 1).bernoulli_(0.7)",
    "({a} + torch.randn({a}.shape, device={a}.device)).sin()",
    "attend({a}, {b}, 0.25)",
]
NORMS = [
    "F.layer_norm({a}.float(), (16,), gain, bias[{i}])",
    "F.rms_norm({a}.float(), (16,), gain, 1e-3)",
    "F.batch_norm({a}.float(), mean, variance, gain, bias[{i}], training=True)",
    "F.group_norm({a}.float(), 2, gain, bias[{i}])",
]
CHECKPOINTS = ["checkpoint(block, {a}, w[{i}], use_reentrant=False)"]
# What these allocate depends on the numbers in `chosen` and `labels`.
MASKS = [
    "{a}.float().masked_scatter(chosen, {b}.float().sin())",
    "{a}.masked_fill(chosen, 0.5).sin()",
    "torch.where(chosen, {a}, {b}.cos())",
    "{a} + {b}[chosen].sin().sum() / 1024",
    "{a} * {b}.masked_select(chosen).float().square().sum().add(1).log().sin()",
    "{a}.index_put((chosen,), {a}.new_ones(())).sin()",
    "{a} + {b}.float()[labels % 32].sin()",
]
SLICE_WRITES = [
    "remember_({a}, bank, {i})",
    "({a} + bank[{i}]).sin()",
    "write_columns({a}, {b})",
    "add_to_rows({a}, {b}).sin()",
    "({a} + clear_columns_(mask)).sin()",
]
DEFAULT_DTYPE = [
    "{a} * (labels / 2100)[:, None]",
    "({a} * torch.linspace(0, 1, 16, device={a}.device)).sin()",
    "{a} * (chosen * 0.7 + 0.3)",
]
WITHOUT_GRADIENT = [
    "{a} * (mask @ teacher).sigmoid()",
    "{a} * F.linear({b}.detach().float(), twin, bias[{i}].detach()).sigmoid()",
    "{a} * taught({b}, twin)",
]
KINDS = [PRODUCTS, PRODUCTS, POINTWISE, VIEWS, IN_PLACE, SEVERAL_RESULTS, RANDOM, NORMS, CHECKPOINTS + PRODUCTS]
KINDS += [MASKS, SLICE_WRITES, DEFAULT_DTYPE + WITHOUT_GRADIENT]
# Each of these makes a loss from `z`, of shape (rows, CLASSES). All but the first make a discrete choice in the region
# that is tiled.
WIDE_LOSSES = [
    "F.cross_entropy(z, labels)",
    "(z.logsumexp(-1) - z.topk(4).values.mean(-1)).mean()",
    "F.cross_entropy(z, z.argmax(-1))",
    "F.cross_entropy(z, labels) + z.max(-1).values.sin().mean()",
    "(z.logsumexp(-1) - z.amax(-1)).mean()",
    "F.cross_entropy(z, labels) + torch.where(z > 1, (z - 1).square(), 0).mean()",
]
# The first two of these give some rows a gradient of exactly zero, and all rows if all of `chosen` is true. The other
# two have a teacher.
WIDE_LOSSES += [
    "F.cross_entropy(z, labels.masked_fill(chosen[:, 0], -100), reduction='sum')",
    "(F.cross_entropy(z, labels, reduction='none') * ~chosen[:, 0]).sum()",
    "F.cross_entropy(z, F.linear(v0.detach(), twin_head).softmax(-1))",
    "F.cross_entropy(z, taught(v0, twin_head).softmax(-1))",
]
# Eager's backward reads none of these parameters, so the caller may write to them before it.
UNREAD_WEIGHTS = ("bias", "twin", "twin_head")
# No op above makes autograd keep one of these, so eager PyTorch lets the caller edit them before the backward.
EDITABLE = ("mask", "centre", "bank", "teacher", "prior")
ROW_DIMENSIONS = {"v0": 0, "mask": 0, "chosen": 0, "labels": 0, "bank": 1}
ARGUMENTS = (
    "v0, mask, chosen, labels, w, bias, gain, head, centre, mean, variance, bank, teacher, prior, twin, twin_head"
)
AUTOCASTS = ["dtype=torch.bfloat16", "dtype=torch.float16", "enabled=False"]


def double_odd_columns_(h):
    h[:, 1::2].mul_(2)
    return h


def track_(h, centre):
    result = (h - centre).sin()
    centre.lerp_(h.detach().float().mean(0), 0.5)
    return result


def attend(query, key, dropout):
    query, key = (t.float().unflatten(1, (1, 4, 4)) for t in (query, key))
    return F.scaled_dot_product_attention(query, key, key, dropout_p=dropout).flatten(1)


def block(h, weight):
    return F.dropout((h @ weight).tanh(), 0.1).sin()


def remember_(h, bank, slot):
    bank[slot] = h.detach()
    return h.sin()


def write_columns(h, source):
    h = h.sin() + 1
    h[:, 4:6] = source[:, :2]
    return h


def add_to_rows(h, source):
    h = h + 1
    h[2:5] += source[:3]
    return h


def clear_columns_(mask):
    mask[:, :2] = 0
    return mask


def taught(h, weight):
    with torch.no_grad():
        return F.linear(h.float(), weight).tanh()


HELPERS = [double_odd_columns_, track_, attend, block, checkpoint]
HELPERS += [remember_, write_columns, add_to_rows, clear_columns_, taught]


@dataclass(frozen=True)
class RandomProgram:
    """A program and the way to run it. Its function returns a loss, and may return logits beside it."""

    source: str = field(repr=False)
    device: str
    rows: int
    density: float  # This share of `chosen` is true.
    dynamic: bool
    offload: bool
    recompute_all: bool
    tightness: float  # The budget is the peak with nothing recomputed at 0, and the lowest peak at 1.
    retains: bool  # The first backward retains the graph, and a second follows.
    # If this is "in place" or ".data", the caller edits `EDITABLE` and the logits that way before the backward.
    edits: str | None
    writes_weights: bool  # The caller writes to `UNREAD_WEIGHTS` before the backward, and changes no version.
    tangent: float  # The backward starts with this gradient of the loss.
    backward_dtype: torch.dtype  # This is torch's default dtype by the time of the backward.

    def function(self):
        scope = {"torch": torch, "F": F, "__name__": __name__, **{helper.__name__: helper for helper in HELPERS}}
        exec(self.source, scope)
        return scope["program"]

    def parameters(self):
        torch.manual_seed(1)
        with torch.device(self.device):
            return {
                "w": [nn.Parameter(torch.randn(WIDTH, WIDTH) / 4) for _ in range(3)],
                "bias": [nn.Parameter(torch.randn(WIDTH) / 4) for _ in range(3)],
                "gain": nn.Parameter(torch.rand(WIDTH) + 0.5),
                "head": nn.Parameter(torch.randn(CLASSES, WIDTH) / 4),
                "twin": nn.Parameter(torch.randn(WIDTH, WIDTH) / 4, requires_grad=False),
                "twin_head": nn.Parameter(torch.randn(CLASSES, WIDTH) / 4, requires_grad=False),
            }

    def arguments(self, rows):
        """Return the same numbers at every call, in tensors that nothing has written to."""
        torch.manual_seed(rows)
        with torch.device(self.device):
            return {
                "v0": torch.randn(rows, WIDTH, requires_grad=True),
                "mask": torch.rand(rows, WIDTH),
                "chosen": torch.rand(rows, WIDTH) < self.density,
                "labels": torch.randint(CLASSES, (rows,)),
                "centre": torch.randn(WIDTH),
                "mean": torch.zeros(WIDTH),
                "variance": torch.ones(WIDTH),
                "bank": torch.randn(SLOTS, rows, WIDTH),
                "teacher": torch.randn(WIDTH, WIDTH) / 4,
                "prior": torch.randn(CLASSES),
            }


def _body(draws, length, device):
    lines, depth = [], 1
    for step in range(length):
        if depth < 4 and draws.random() < 1 / 7:
            lines.append("    " * depth + f"with torch.autocast({device!r}, {draws.choice(AUTOCASTS)}):")
            depth += 1
        template = draws.choice(draws.choice(KINDS))
        # A product needs one dtype, which an earlier autocast block may have changed.
        latest = f"v{step}.float()" if "w[" in template or "cat(" in template else f"v{step}"
        earlier, weight = f"v{draws.randint(0, step)}", draws.randrange(3)
        lines.append("    " * depth + f"v{step + 1} = " + template.format(a=latest, b=earlier, i=weight))
        if depth > 1 and draws.random() < 1 / 3:
            depth -= 1
    return lines


def _wide_ending(draws, last):
    logits = f"F.linear({last}, head)" + draws.choice(["", " - prior"])
    return [
        f"    logits = {logits}",
        "    z = logits + prior",
        f"    return {draws.choice(WIDE_LOSSES)}, " + draws.choice(["logits", ""]),
    ]


def random_program(seed, device="cpu"):
    """Return a seed's program.

    Its main features follow remainders of the seed, so a few seeds in a row have each, and many have every mixture.
    """
    draws = random.Random(seed)
    edits, retains, offload, wide = seed % 3 == 1, seed % 4 == 3, seed % 5 == 2, seed % 11 == 1
    length = draws.randint(2, 4) if wide else draws.randint(3, 7)
    last = f"v{length}.float()"
    lines = [f"def program({ARGUMENTS}):", *_body(draws, length, device)]
    lines += _wide_ending(draws, last) if wide else [f"    return {last}.sin().mean(),"]
    return RandomProgram(
        "\n".join(lines),
        device,
        rows=ROWS_THAT_TILE if wide else ROWS_THAT_OFFLOAD if offload else FEW_ROWS,
        density=draws.choice([0.1, 0.9, 1.0]),
        dynamic=draws.random() < 1 / 8,
        offload=offload,
        recompute_all=draws.random() < 1 / 8,
        tightness=draws.choice([1.0, 0.9, 0.75] if wide or offload else [1.0, 0.9, 0.75, 0.6, 0.5, 0.3, 0.1]),
        retains=retains,
        edits=draws.choice(["in place", ".data"]) if edits else None,
        writes_weights=seed % 7 in (1, 2, 3),
        tangent=draws.choice([1, 0, math.inf, -math.inf] if wide else [1] * 8 + [0, math.inf]),
        backward_dtype=torch.float64 if draws.random() < 1 / 4 else torch.float32,
    )
