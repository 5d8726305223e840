"""Finds a model's repeated blocks, the modules that loop over them, and its head."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from torch import nn

from remat.adapter.modules import unwrapped

LISTS = (nn.ModuleList, nn.ModuleDict)  # These have no forward, so their owner calls their members.
WIDENING = 2  # A head has at least this many times as many outputs as inputs.


@dataclass(frozen=True)
class Structure:
    """The parts of a model that `remat.compile` treats differently."""

    blocks: list[nn.Module]
    head: nn.Linear | None
    # The top's forward runs the blocks and then the head. It is the model without any wrappers, such as PEFT's.
    top: nn.Module
    backbones: list[nn.Module]  # These lie between the top and the blocks, the outermost first.
    top_has_loop: bool  # If the top calls the blocks itself, no graph break can part them from its head.


def structure_of(model: nn.Module) -> Structure:
    blocks = list(dict.fromkeys(_repeated_blocks(model))) or list(_only_layers(model))
    inside = {module for block in blocks for module in block.modules()}
    linears = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in inside]
    wide = (linear for linear in linears if linear.out_features >= WIDENING * linear.in_features)
    head = max(wide, key=lambda linear: linear.out_features, default=None)

    def holds_blocks(module: nn.Module) -> bool:
        return module not in inside and not inside.isdisjoint(module.modules())

    def has_loop(module: nn.Module) -> bool:
        return not inside.isdisjoint(_members(module))

    top = model
    while not has_loop(top) and len(holders := list(filter(holds_blocks, _members(top)))) == 1:
        (child,) = holders
        is_wrapped = _uses_of_parameters(child) == _uses_of_parameters(top) and not has_loop(child)
        if not (is_wrapped or head in set(child.modules())):
            break
        top = child
    backbones = [m for m in top.modules() if m is not top and not isinstance(m, LISTS) and holds_blocks(m)]
    return Structure(blocks, head, top, [m for m in backbones if unwrapped(m) is m], has_loop(top))


def kind_of(block: nn.Module) -> Hashable:
    """Return a key that is equal for blocks that can share a graph.

    It leaves out numbers, since blocks often know their own index and never read it. Dynamo guards on those it reads.
    """
    parameters = tuple((name, tuple(p.shape), p.dtype, p.requires_grad) for name, p in block.named_parameters())
    settings = tuple(
        (name, value)
        for module in block.modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | str | None) and not name.startswith("_") and name != "training"
    )
    return tuple(map(type, block.modules())), parameters, settings


def _uses_of_parameters(module: nn.Module) -> int:
    """Count a module's parameters once for each use, so that a head which shares the embedding's weight counts too."""
    return len(list(module.named_parameters(remove_duplicate=False)))


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that this one's forward may call."""
    for child in map(unwrapped, module.children()):
        yield from _members(child) if isinstance(child, LISTS) else (child,)


def _could_be_a_block(module: nn.Module) -> bool:
    """Return whether a module has parameters and is more than one torch layer, which leaves nothing to recompute."""
    is_one_layer = type(module).__module__.startswith("torch.nn") and not any(True for _ in module.children())
    return not is_one_layer and any(True for _ in module.parameters())


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost repeated blocks. They are the members of a list, or have numbered names such as `block1`."""
    numbered = (unwrapped(child) for name, child in module.named_children() if re.search(r"\d$", name))
    found = _members(module) if isinstance(module, LISTS) else (m for m in numbered if not isinstance(m, LISTS))
    siblings = list(filter(_could_be_a_block, found))
    shapes = Counter((type(m), *(p.shape for p in m.parameters())) for m in siblings)
    repeated = {shape[0] for shape, count in shapes.items() if count > 1}
    # All of a list's members are layers, as in a hybrid model. A Sequential may also hold the stem and the head.
    blocks = [m for m in siblings if type(m) in repeated or (repeated and isinstance(module, nn.ModuleList))]
    yield from blocks
    for child in _members(module) if blocks else module.children():
        if child not in blocks:
            yield from _repeated_blocks(child)


def _only_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the layer of a model that has just one, which still shows where its backbone ends."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == 1)
    return (layer for found in lists for layer in _members(found) if _could_be_a_block(layer))
