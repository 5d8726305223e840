"""Steps with a wide value, each a function of `head_inputs()`."""

import torch
import torch.nn.functional as F

from tests.tiling.joints import HIDDEN, WIDE


def head_inputs(batch=4, length=33, dtype=torch.float32) -> list:
    """Hidden states, the head's weight and bias, labels of which some are ignored, and class weights."""
    torch.manual_seed(0)
    labels = torch.randint(WIDE, (batch, length))
    labels[:, 2::5] = -100
    leaves = [torch.randn(batch, length, HIDDEN), torch.randn(WIDE, HIDDEN) / 4, torch.randn(WIDE)]
    return [*(leaf.to(dtype).requires_grad_() for leaf in leaves), labels, torch.rand(WIDE).to(dtype)]


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def padded_labels(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight).float(), F.pad(labels, (0, 1), value=-100)[:, 1:])


def sliced_logits(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight, bias)[:, :-1], labels[:, 1:])


def sliced_at_both_ends(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight)[:, 2:][:, :-1], labels[:, 3:], reduction="sum")


def smoothed_and_weighted(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight, bias), labels, weight=classes, label_smoothing=0.1)


def soft_capped(hidden, weight, bias, labels, classes):
    return cross_entropy(torch.tanh(F.linear(hidden, weight) / 3) * 3, labels, reduction="sum")


def tied_weights(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(F.embedding(labels.clamp_min(0), weight).sin(), weight), labels)


def loss_per_token(hidden, weight, bias, labels, classes):
    return cross_entropy(F.linear(hidden, weight), labels, reduction="none")


def classes_in_the_middle(hidden, weight, bias, labels, classes):
    return F.cross_entropy(F.linear(hidden, weight).transpose(1, 2), labels)


def with_z_loss_and_accuracy(hidden, weight, bias, labels, classes):
    logits = F.linear(hidden, weight)
    extras = logits.logsumexp(-1).square().mean() + logits.square().mean()
    return cross_entropy(logits, labels) + extras, (logits.argmax(-1) == labels).sum()


def gathered_log_probabilities(hidden, weight, bias, labels, classes):
    return F.linear(hidden, weight).log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None])


def gelu_mlp(hidden, weight, bias, labels, classes):
    return hidden + F.gelu(F.linear(hidden, weight, bias)) @ weight


def swiglu_mlp(hidden, weight, bias, labels, classes):
    return (F.silu(F.linear(hidden, weight)) * F.linear(hidden, weight.cos())) @ weight


def fused_swiglu_mlp(hidden, weight, bias, labels, classes):
    gate, up = F.linear(hidden, weight).chunk(2, dim=-1)
    return (F.silu(gate) * up) @ weight[: WIDE // 2]


def scaled_by_position(hidden, weight, bias, labels, classes):
    scale = torch.arange(hidden.shape[1])[:, None] * 0.1
    return (F.linear(hidden, weight) * scale).tanh().transpose(0, 1).sum(-1)


def summed_over_the_batch(hidden, weight, bias, labels, classes):
    return (F.linear(hidden, weight) * hidden[:, :1, :1]).sin().sum((0, 2))


def returns_logits(hidden, weight, bias, labels, classes):
    logits = F.linear(hidden, weight, bias)
    return cross_entropy(logits[:, :-1], labels[:, 1:]), logits


def under_autocast(hidden, weight, bias, labels, classes):
    with torch.autocast("cpu", torch.bfloat16, enabled=hidden.dtype != torch.float64):
        return sliced_logits(hidden, weight, bias, labels, classes)


def mixture_of_two(hidden, weight, bias, labels, classes):
    first, second = F.linear(hidden, weight).log_softmax(-1), F.linear(hidden.cos(), weight).log_softmax(-1)
    return F.kl_div(torch.stack([first, second]).logsumexp(0), first, reduction="none", log_target=True).sum()


def selected_classes(hidden, weight, bias, labels, classes):
    scores = F.linear(hidden, weight).log_softmax(-1)
    return scores[..., 0].clone(), scores[:, :, labels[0].clamp_min(0)[:4]]


def decomposed_losses(hidden, weight, bias, labels, classes):
    """Return two losses that divide by the number of elements, which is different in a tile."""
    logits = F.layer_norm(F.linear(hidden, weight).roll(1, dims=-1), (WIDE,))
    return F.mse_loss(logits, classes.expand_as(logits)) + F.smooth_l1_loss(logits, bias.detach().expand_as(logits))


def with_an_adapter(hidden, weight, bias, labels, classes):
    adapter = F.linear(F.linear(hidden, weight[:4].sin()), weight[:, :4].cos())
    return cross_entropy(adapter * 0.5 + F.linear(hidden, weight), labels)


def every_pair(hidden, weight, bias, labels, classes):
    pairs = (hidden.flatten(0, 1)[:, None] - weight).square().sum(-1)
    return pairs.logsumexp(-1)
