"""The ways to run a workload. Each changes the workload that it is given, and returns the forward to call."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from bench.workloads.models import Workload
from remat.adapter.profiling import stock_inductor, tracing_through_checkpoints

Forward = Callable[..., object]

LOSS_CHUNKS = 16
IGNORED_LABEL = -100
MATMULS = [
    getattr(torch.ops.aten, name).default
    for name in (
        "mm",
        "addmm",
        "bmm",
        "convolution",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    )
]


def eager(workload: Workload) -> Forward:
    return workload.model


def inductor(workload: Workload, activation_memory_budget: float = 1.0) -> Forward:
    # As one graph, so that no peer is slow because a part of it quietly ran eagerly.
    workload.model.compile(backend=stock_inductor(activation_memory_budget), fullgraph=True)
    return workload.model


def eager_blocks(workload: Workload, **checkpoint_options: object) -> Forward:
    """`torch.utils.checkpoint` around each block."""
    for block in workload.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **checkpoint_options)
    return workload.model


def compiled_blocks(workload: Workload, **checkpoint_options: object) -> Forward:
    eager_blocks(workload, **checkpoint_options)
    return tracing_through_checkpoints(inductor(workload).__call__)


def selective(workload: Workload) -> Forward:
    """Compiled checkpoints that save the results of matrix products, convolutions and attention."""
    return compiled_blocks(workload, context_fn=partial(create_selective_checkpoint_contexts, MATMULS))


def chunked_loss(workload: Workload) -> Forward:
    """A language model with checkpointed blocks and a loss chunked by hand, which never holds all the logits."""
    model = eager_blocks(workload)

    def summed_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).float(), targets, ignore_index=IGNORED_LABEL, reduction="sum")

    def forward(input_ids: Tensor, labels: Tensor) -> Tensor:
        hidden = model.model(input_ids=input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        chunks = zip(hidden.chunk(LOSS_CHUNKS), targets.chunk(LOSS_CHUNKS))
        total = sum(checkpoint(summed_loss, *chunk, use_reentrant=False) for chunk in chunks)
        return total / (targets != IGNORED_LABEL).sum()

    return forward


def returning_loss(method: Callable[..., Forward]) -> Callable[..., Forward]:
    """The method on a model that returns only its loss, so that neither the caller nor a graph holds the logits."""

    def apply(workload: Workload, **options: object) -> Forward:
        forward = workload.model.forward
        workload.model.forward = lambda **batch: forward(**batch).loss
        return method(workload, **options)

    return apply


def remat_backend() -> Callable[..., object]:
    """The callable rather than the name, which a checkout that is not installed lacks."""
    from remat.backend import compile_graph

    return compile_graph


def remat_model(workload: Workload, **options: object) -> Forward:
    workload.model.compile(backend=remat_backend(), options=options)
    return workload.model


def remat_loss(workload: Workload, **options: object) -> Forward:
    """remat on a function that returns only the loss."""

    def loss(**batch: Tensor) -> Tensor:
        return workload.model(**batch).loss

    return torch.compile(loss, backend=remat_backend(), options=options)


def remat_blocks(workload: Workload, **options: object) -> Forward:
    """remat on each block by itself."""
    for block in workload.blocks:
        block.compile(backend=remat_backend(), options=dict(options))
    return workload.model


def remat_with_three_breaks(workload: Workload, **options: object) -> Forward:
    """remat on a Llama whose forward breaks into four graphs."""
    compiled = torch.compile(_forward_in_four_graphs, backend=remat_backend(), options=options)
    return partial(compiled, workload.model, torch.compiler.disable(lambda: None))


def _forward_in_four_graphs(
    model: nn.Module, break_graph: Callable[[], None], input_ids: Tensor, labels: Tensor
) -> dict[str, Tensor]:
    # Written out, since Dynamo gives up on the whole frame if a break is inside a loop.
    decoder = model.model
    quarter = len(decoder.layers) // 4
    hidden = decoder.embed_tokens(input_ids)
    rotation = decoder.rotary_emb(hidden, torch.arange(input_ids.size(1), device=hidden.device)[None])
    hidden = _through(decoder.layers[:quarter], hidden, rotation)
    break_graph()
    hidden = _through(decoder.layers[quarter : 2 * quarter], hidden, rotation)
    break_graph()
    hidden = _through(decoder.layers[2 * quarter : 3 * quarter], hidden, rotation)
    break_graph()
    hidden = _through(decoder.layers[3 * quarter :], hidden, rotation)
    logits = model.lm_head(decoder.norm(hidden))
    return {"loss": model.loss_function(logits, labels, model.config.vocab_size), "logits": logits}


def _through(layers: Iterable[nn.Module], hidden: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    for layer in layers:
        hidden = layer(hidden, position_embeddings=rotation)
    return hidden


REMAT_METHODS = (remat_model, remat_loss, remat_blocks, remat_with_three_breaks)
