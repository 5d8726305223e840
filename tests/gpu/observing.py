"""What a step really calls, as torch's profiler records it."""

import re
from typing import NamedTuple

import pytest
import torch

from remat.plan.cost.devices import profile_named


class AttentionCall(NamedTuple):
    kernel: str
    queries: int
    is_causal: bool
    has_bias: bool


def calls_in(step):
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as recorded:
        step()
    events = (event for event in recorded.function_events if not _is_inside_itself(event))
    return sorted(events, key=lambda event: event.time_range.start)


def _is_inside_itself(event):
    """Return whether an op was called by itself, as happens when the emulator's kernel calls it on the CPU."""
    outer = event.cpu_parent
    while outer and outer.name != event.name:
        outer = outer.cpu_parent
    return outer is not None


def attention_calls(step):
    """Return a step's calls of fused attention's forward, including those that are recomputed."""
    calls = []
    for event in calls_in(step):
        if match := re.fullmatch(r"aten::(_scaled_dot_product_([a-z]+)_attention)", event.name):
            names = [argument.name for argument in getattr(torch.ops.aten, match[1]).default._schema.arguments]
            shapes, scalars = dict(zip(names, event.input_shapes)), dict(zip(names, event.concrete_inputs))
            calls.append(
                AttentionCall(match[2], shapes["query"][2], scalars["is_causal"], bool(shapes.get("attn_bias")))
            )
    return calls


def products_in(step):
    """Return the shapes of the two factors of each matrix product in a step."""
    events = (event for event in calls_in(step) if event.name in ("aten::mm", "aten::addmm", "aten::bmm"))
    return [tuple(event.input_shapes[1:3] if "add" in event.name else event.input_shapes[:2]) for event in events]


def profile_of_the_card():
    if not (profile := profile_named(torch.cuda.get_device_name())):
        pytest.skip("remat has no profile of this card")
    return profile.name
