"""A method is a way to run a workload. It changes the workload that it is given, and returns the forward to call."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bench.harness.stock import stock_inductor, tracing_through_checkpoints
from bench.workloads.models import Workload

Forward = Callable[..., object]

LOSS_CHUNKS = 16
IGNORED_LABEL = -100
ATTENTION_OPS = [
    getattr(torch.ops.aten, name).default
    for name in (
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
]


def eager(workload: Workload) -> Forward:
    return workload.model


def inductor(workload: Workload, activation_memory_budget: float = 1.0) -> Forward:
    # The model has to be one graph, so that no peer is slow because a part of it quietly ran uncompiled.
    workload.model.compile(backend=stock_inductor(activation_memory_budget), fullgraph=True)
    return workload.model


def eager_blocks(workload: Workload, **checkpoint_options: object) -> Forward:
    """Put `torch.utils.checkpoint` around each block."""
    for block in workload.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **checkpoint_options)
    return workload.model


def compiled_blocks(workload: Workload) -> Forward:
    eager_blocks(workload)
    return tracing_through_checkpoints(inductor(workload).__call__)


def transformers_checkpoints(workload: Workload, **options: object) -> Forward:
    """Turn on the checkpointing of transformers, which takes `every_n_layers` and `offload`."""
    workload.model.activation_checkpointing_enable(**options)
    return workload.model


def saving_attention(workload: Workload) -> Forward:
    """Checkpoint each block but keep the output of its attention, as Axolotl does."""
    return eager_blocks(workload, context_fn=partial(create_selective_checkpoint_contexts, ATTENTION_OPS))


def chunked_loss(workload: Workload) -> Forward:
    """Checkpoint the blocks of a language model and compute its loss in chunks, so that its logits are never whole."""
    eager_blocks(workload)
    model = workload.model

    def summed_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, ignore_index=IGNORED_LABEL, reduction="sum")

    def forward(input_ids: Tensor, labels: Tensor) -> Tensor:
        hidden = model.model(input_ids=input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        chunks = zip(hidden.chunk(LOSS_CHUNKS), targets.chunk(LOSS_CHUNKS))
        total = sum(checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in chunks)
        return total / (targets != IGNORED_LABEL).sum()

    return forward


def eager_loss(workload: Workload) -> Forward:
    """Return only the loss, so that the caller does not hold the logits."""
    return lambda **batch: workload.model(**batch).loss


def remat_backend() -> Callable[..., object]:
    """Return the backend itself, since its name is not registered in a checkout that is not installed."""
    from remat.backend import compile_graph

    return compile_graph


def remat_model(workload: Workload, **options: object) -> Forward:
    workload.model.compile(backend=remat_backend(), options=options)
    return workload.model


def remat_loss(workload: Workload, **options: object) -> Forward:
    """Compile a function that returns only the loss."""
    return torch.compile(eager_loss(workload), backend=remat_backend(), options=options)


REMAT_METHODS = (remat_model, remat_loss)
