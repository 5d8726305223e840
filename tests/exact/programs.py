"""Random training programs, written out as Python so that a failing one can be read and run."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES = 16, 2100
FEW_ROWS, ROWS_THAT_TILE, ROWS_THAT_OFFLOAD = 48, 160, 1024

# Each takes and gives (rows, WIDTH). `a` is the latest value, `b` any earlier one, and `i` picks a shared weight.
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
    "{a} * torch.stack(torch.var_mean({b}, 1, keepdim=True)).sum(0).tanh()",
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
KINDS = [PRODUCTS, PRODUCTS, POINTWISE, VIEWS, IN_PLACE, SEVERAL_RESULTS, RANDOM, NORMS, CHECKPOINTS + PRODUCTS]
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


@dataclass(frozen=True)
class RandomProgram:
    source: str
    device: str
    rows: int
    dynamic: bool
    offload: bool
    recompute_all: bool
    tightness: float  # 0 is the peak with nothing recomputed, and 1 the lowest

    def function(self):
        helpers = {helper.__name__: helper for helper in (double_odd_columns_, track_, attend, block, checkpoint)}
        scope = {"torch": torch, "F": F, "__name__": __name__, **helpers}
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, rows):
        """The same numbers at every call, in tensors that nothing has written to."""
        torch.manual_seed(rows)
        with torch.device(self.device):
            return {
                "v0": torch.randn(rows, WIDTH, requires_grad=True),
                "mask": torch.rand(rows, WIDTH),
                "labels": torch.randint(CLASSES, (rows,)),
                "w": [nn.Parameter(torch.randn(WIDTH, WIDTH) / 4) for _ in range(3)],
                "bias": [nn.Parameter(torch.randn(WIDTH) / 4) for _ in range(3)],
                "gain": nn.Parameter(torch.rand(WIDTH) + 0.5),
                "head": nn.Parameter(torch.randn(CLASSES, WIDTH) / 4),
                "centre": torch.randn(WIDTH),
                "mean": torch.zeros(WIDTH),
                "variance": torch.ones(WIDTH),
            }


def one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


@st.composite
def programs(draw, device="cpu"):
    lines, depth = ["def program(v0, mask, labels, w, bias, gain, head, centre, mean, variance):"], 1
    length = draw(st.integers(3, 7))
    for step in range(length):
        if depth < 4 and draw(one_in(7)):
            lines.append("    " * depth + f"with torch.autocast({device!r}, {draw(st.sampled_from(AUTOCASTS))}):")
            depth += 1
        template = draw(st.sampled_from(KINDS).flatmap(st.sampled_from))
        # A product needs one dtype, which an earlier autocast block may have changed.
        latest = f"v{step}.float()" if "w[" in template or "cat(" in template else f"v{step}"
        earlier, weight = f"v{draw(st.integers(0, step))}", draw(st.integers(0, 2))
        lines.append("    " * depth + f"v{step + 1} = " + template.format(a=latest, b=earlier, i=weight))
        if depth > 1 and draw(one_in(3)):
            depth -= 1
    wide, offload = draw(one_in(16)), draw(one_in(6))
    loss = "F.cross_entropy(F.linear({}, head), labels)" if wide else "{}.sin().mean()"
    lines.append("    return " + loss.format(f"v{length}.float()"))
    rows = ROWS_THAT_TILE if wide else ROWS_THAT_OFFLOAD if offload else FEW_ROWS
    tightness = draw(st.sampled_from([1.0, 0.9, 0.75, 0.6, 0.5, 0.3, 0.1]))
    return RandomProgram("\n".join(lines), device, rows, draw(one_in(8)), offload, draw(one_in(8)), tightness)
