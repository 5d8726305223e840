"""Gives the fake copy of a model LoRA adapters, and weights in 4 bits.

Layers are changed in place, since a function may refer to one that is no module's child.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from remat.adapter.fake import Fakes
from remat.errors import RematError
from remat.offline.layers import features, head_and_body, never_quantized
from remat.util.units import size_text

BLOCK_ELEMENTS = 64
SCALING = 2.0  # LoRA scales its result by this. Any value but 1 gives the same graph.


class LoRA(nn.Module):
    """A LoRA layer like PEFT's, with no dropout. It has PEFT's names, so that the same patterns match in a real run."""

    def __init__(self, base_layer: nn.Module, rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.in_features, self.out_features = features(base_layer)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(self.in_features, rank, bias=False, dtype=dtype)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, self.out_features, bias=False, dtype=dtype)})

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    @property
    def bias(self) -> Any:
        return self.base_layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result, down, up = self.base_layer(x), self.lora_A["default"], self.lora_B["default"]
        return (result + up(down(x.to(down.weight.dtype))) * SCALING).to(result.dtype)  # type: ignore[arg-type]


def adapt(fakes: Fakes, models: Sequence[nn.Module], rank: int | None, nf4: bool, autocast: Any) -> list[str]:
    """Add adapters of this rank and quantize the frozen layers, as asked. Return notes on what was done."""
    found = list(map(head_and_body, models))
    layers = list(dict.fromkeys(layer for _, body in found for layer in body))
    if not layers:
        raise RematError(
            f"{'lora' if rank else 'quantize'} is for nn.Linear layers other than the head. It found none."
        )
    heads = ", ".join(head for head, _ in found if head)
    notes = []
    if rank and any(hasattr(module, "lora_A") for model in models for module in model.modules()):
        raise RematError("the model has LoRA adapters already, so leave lora out.")
    dtypes = {layer: _dtype_of(layer) for layer in layers}
    for parameter in fakes.tensors if rank else ():
        parameter.requires_grad_(parameter.requires_grad and not isinstance(parameter, nn.Parameter))
    if nf4:
        spared = set().union(*map(never_quantized, models))
        count, size = _quantize(fakes, models, [layer for layer in layers if layer not in spared], autocast)
        notes.append(f"{count} frozen linear layers are in NF4, and take {size_text(size)} with their scales.")
    if rank:
        size = sum(_add_adapter(fakes, layer, rank, dtypes[layer]) for layer in layers)
        notes.append(f"Only adapters of rank {rank} on {len(layers)} linear layers train: {size_text(size)}.")
    return notes + [f"The head, {heads}, is left as it is."] * bool(heads)


def _dtype_of(layer: Any) -> torch.dtype:
    """Return the dtype that a layer had before any quantization.

    bitsandbytes' 8-bit layers do not record it, and are made from fp16.
    """
    dtype = getattr(getattr(layer.weight, "quant_state", None), "dtype", layer.weight.dtype)
    return dtype if dtype.is_floating_point else torch.float16


def _become(layer: nn.Module, new: nn.Module) -> None:
    layer.__class__, layer.__dict__ = type(new), vars(new.train(layer.training))


def _add_adapter(fakes: Fakes, layer: nn.Module, rank: int, dtype: torch.dtype) -> int:
    """Turn a layer into a LoRA layer around itself, and return the bytes of the adapter."""
    base = object.__new__(type(layer))
    base.__dict__ = vars(layer)
    with fakes:
        adapted = LoRA(base, rank, dtype)
    _become(layer, adapted)
    added = [*adapted.lora_A.parameters(), *adapted.lora_B.parameters()]
    fakes.tensors += added
    return sum(parameter.nbytes for parameter in added)


def _quantize(fakes: Fakes, models: Sequence[nn.Module], layers: list[Any], autocast: Any) -> tuple[int, int]:
    """Turn the frozen layers into bitsandbytes' `Linear4bit`. Return how many there are, and their bytes."""
    try:
        import bitsandbytes as bnb
    except ImportError:
        raise RematError("quantize needs bitsandbytes. Install it with: pip install bitsandbytes") from None
    plain = [layer for layer in layers if fakes.is_plain(layer.weight) and not hasattr(layer.weight, "quant_state")]
    if not (plain := [layer for layer in plain if layer.weight.is_floating_point()]):
        raise RematError("the model is quantized already, so leave quantize out.")
    if not (frozen := [layer for layer in plain if not layer.weight.requires_grad]):
        raise RematError("weights in 4 bits cannot train, and no linear layer is frozen. Add lora, or freeze some.")
    packed: dict[torch.Tensor, Any] = {}  # Layers may share a weight, so each weight is packed only once.
    for layer in frozen:
        (inputs, outputs), weight = features(layer), layer.weight
        if weight not in packed:
            with fakes:
                whole = torch.empty(outputs, inputs, dtype=weight.dtype)
                data, state = bnb.functional.quantize_4bit(whole, blocksize=BLOCK_ELEMENTS, quant_type="nf4")
                packed[weight] = nn.Parameter(data, requires_grad=False)
            packed[weight].quant_state = state
        new = bnb.nn.Linear4bit(inputs, outputs, False, autocast or weight.dtype, False, "nf4", device="meta")
        new.weight, new.bias, new.quant_state = packed[weight], layer.bias, packed[weight].quant_state
        _become(layer, new)
    replaced = packed.keys() - {parameter for model in models for parameter in model.parameters()}
    added = [part for new in packed.values() for part in (new, new.quant_state.absmax, new.quant_state.code)]
    fakes.tensors = [*(tensor for tensor in fakes.tensors if tensor not in replaced), *added]
    return len(frozen), sum(tensor.nbytes for tensor in added)
