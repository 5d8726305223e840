"""CUDA's three fused attentions, worked out in fp32, with the demands that the real kernels make of their arguments."""

import torch

from tests.emulator import runtime, state


def check(name, given):
    """Make the checks that torch's attention.cu and attention_backward.cu make."""
    if any(given[part].stride(-1) != 1 for part in ("query", "key", "value")):
        raise RuntimeError("the last dimension must be contiguous")
    if "efficient" in name and (bias := given.get("attn_bias")) is not None:
        strides = [stride for size, stride in zip(bias.shape[:3], bias.stride()) if size > 1]
        if bias.stride(-1) != 1 or any(stride * bias.itemsize % 16 for stride in strides):
            raise RuntimeError(f"attn_bias is not aligned: its strides are {bias.stride()}")
    if "efficient" in name and given["query"].size(1) != given["key"].size(1):
        raise RuntimeError("the efficient kernel takes no grouped heads")
    if "cudnn" in name and given["is_causal"] and given["attn_bias"] is not None:
        state.faults.append("torch never gives cuDNN both a bias and is_causal, so it is not known to take them")
    if name.endswith("efficient_attention_backward") and given["dropout_p"] and given["philox_seed"].is_cuda:
        state.faults.append("segmentation fault: efficient attention's backward reads its seed on the host")


def scratch_bytes(name, given):
    """Return the sizes of a backward's fp32 accumulator for the query's gradient, and of its sums for the rows."""
    batch, heads, rows, width = given["query"].shape
    padded_rows = batch * heads * -(-rows // 128) * 128
    return [4 * padded_rows * -(-width // 32) * 32, 4 * padded_rows] if "backward" in name else []


def run(name, device, given):
    """Return the op's results in order, with None for those that only the real backward would read."""
    query, key, value = (given[part].float() for part in ("query", "key", "value"))
    groups, scale = query.shape[1] // key.shape[1], given["scale"] or query.shape[-1] ** -0.5
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given["is_causal"]:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights, philox = scores.softmax(-1).nan_to_num(), _philox_state(name, device, given)
    with runtime.drawing_from(*philox):
        kept = (torch.rand(weights.shape, dtype=torch.float32) >= given["dropout_p"]).float() / (1 - given["dropout_p"])
    if "backward" not in name:
        seeds = [torch.tensor(philox), None] if "flash" in name else list(map(torch.tensor, philox))
        output = (weights * kept) @ value
        return (output, None, *seeds) if "efficient" in name else (output, *[None] * 5, *seeds, None)
    incoming = given["grad_out_" if "efficient" in name else "grad_out"].float()
    of_scores = weights * (incoming @ value.mT * kept - (incoming * given["out"]).sum(-1, keepdim=True))
    of_key, of_value = of_scores.mT @ query * scale, (weights * kept).mT @ incoming
    ungrouped = [gradient.unflatten(1, (-1, groups)).sum(2) for gradient in (of_key, of_value)]
    return of_scores @ key * scale, *ungrouped, of_scores


def _philox_state(name, device, given):
    if not given["dropout_p"]:
        return 0, 0
    if "backward" not in name:
        return runtime.next_philox_state(device)
    if "flash" in name:
        return given["philox_seed"].view(torch.int64).tolist()
    return given["philox_seed"].item(), given["philox_offset"].item()
