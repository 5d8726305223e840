"""Finds a model's blocks, its head and its linear layers."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

HEAD_NAMES = ("head", "classifier", "score")  # In most libraries, the name of a head ends in one of these.


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the modules that have parameters and are no other module's child."""
    inner = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in inner and list(module.parameters())]


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """Return the outermost repeated modules that are made of others, such as a transformer's layers."""
    kinds, blocks = Counter(map(type, module.children())), []
    for child in module.children():
        is_repeated = isinstance(module, nn.Sequential | nn.ModuleDict) and kinds[type(child)] > 1
        is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        has_layers = any(True for layer in child.children() for _ in layer.parameters())
        is_block = (is_repeated or isinstance(module, nn.ModuleList)) and is_called and has_layers
        blocks += [child] if is_block else blocks_of(child)
    return list(dict.fromkeys(blocks))


def is_transposed(layer: nn.Module) -> bool:
    """Return whether a layer is transformers' Conv1D, a linear layer whose weight has the inputs first."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def features(layer: nn.Module) -> tuple[int, int]:
    """Return the widths of a linear layer's input and output."""
    return (layer.nx, layer.nf) if is_transposed(layer) else (layer.in_features, layer.out_features)  # type: ignore[return-value]


def _linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the linear layers that the model calls, with their names.

    `nn.MultiheadAttention` reads the weight of its output projection, and never calls that layer.
    """
    uncalled = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    for name, module in model.named_modules():
        if (isinstance(module, nn.Linear) or is_transposed(module)) and module not in uncalled:
            yield name, module


def never_quantized(model: nn.Module) -> set[nn.Module]:
    """Return the layers that transformers keeps in fp32. T5 casts its activations to the dtype of one's weight."""
    names = {name for module in model.modules() for name in getattr(module, "_keep_in_fp32_modules", None) or ()}
    return {layer for path, layer in model.named_modules() if names.intersection(path.split("."))}


def head_and_body(model: nn.Module) -> tuple[str | None, list[nn.Module]]:
    """Return the name of a model's head, if it has one, and its other linear layers."""
    layers = {layer: name for name, layer in _linear_layers(model)}
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    outside = [layer for layer in layers if layer not in in_blocks]
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    guesses = [
        *(module.get_output_embeddings() for module in model.modules() if hasattr(module, "get_output_embeddings")),  # type: ignore[operator]
        *(layer for layer in outside if layer.weight in embeddings),
        *(layer for layer in reversed(outside) if layers[layer].endswith(HEAD_NAMES)),
        *(layer for layer in list(layers)[1:][-1:] if layer in outside),
    ]
    head = next((guess for guess in guesses if guess in layers), None)
    return layers.get(head), [layer for layer in layers if layer is not head]  # type: ignore[arg-type]
