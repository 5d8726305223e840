"""Finds the regions of a joint graph, starting from its largest values."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.passes.analysis.drift import CASTS
from remat.passes.fx.nodes import is_tensor, val, viewed
from remat.passes.fx.shapes import Symbols, shape_of
from remat.passes.tiling.attention import attention_region
from remat.passes.tiling.decompose import can_decompose
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.growth import MIN_INNER_BYTES, MIN_WIDENING, MIXES_ROWS, Growth
from remat.passes.tiling.regions import Obstacle, Region
from remat.passes.tiling.rows import Rows
from remat.passes.tiling.rules import GROUPED, MATMULS, is_pointwise, operands_of

# A value is still wide at more than this share of the seed's result, which may be split in two or three, as a fused
# gate and up projection is.
MOST_NARROW_SHARE = 1 / 4


@dataclass
class Found:
    """The regions share no node, and can all be tiled at once."""

    regions: list[Region] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)

    def is_better_than(self, other: "Found") -> bool:
        return (len(self.regions), -len(self.obstacles)) > (len(other.regions), -len(other.obstacles))


def find_regions(graph: Dependencies) -> Found:
    symbols, found = graph.symbols, Found()
    inputs = {node: _input_elements(node, symbols) for node in graph.nodes if node not in graph.backward}
    seeds = [node for node, elements in inputs.items() if 0 < MIN_WIDENING * elements <= symbols.elements(node)]
    visited: set[fx.Node] = set()
    taken: set[fx.Node] = set()
    delayed: set[fx.Node] = set()

    def add(outcome: Region | Obstacle | None) -> None:
        if isinstance(outcome, Obstacle):
            found.obstacles.append(outcome)
        elif outcome:
            moves = {node for loop in outcome.loops for node in loop.delayed}
            # Two loops that each wait for the other could not be put in any order.
            if outcome.members.isdisjoint(taken) and outcome.members.isdisjoint(delayed) and moves.isdisjoint(taken):
                found.regions.append(outcome)
                found.obstacles += outcome.obstacles
                taken.update(outcome.members)
                delayed.update(moves)

    for seed in sorted(seeds, key=lambda node: (-symbols.elements(node), -inputs[node])):
        if seed not in visited and seed not in taken:
            add(_grow(graph, seed, visited))
    for node in graph.nodes:
        add(attention_region(graph, node))
    found.regions.sort(key=lambda region: graph.position[region.seed])
    return found


def _input_elements(node: fx.Node, symbols: Symbols) -> float:
    """Of the input that a product or a broadcast makes its result from. Infinite for what could be no seed."""
    if not (node.target in (*MATMULS, GROUPED) or is_pointwise(node)) or not all(
        map(symbols.can_compute, shape_of(node))
    ):
        return math.inf
    if len(shape_of(node)) < 2 or symbols.elements(node) * torch.float64.itemsize < MIN_INNER_BYTES:
        return math.inf
    if node.target is GROUPED:
        return symbols.elements(operands_of(node)[0])
    if node.target not in MATMULS:
        operands = operands_of(node)
        return max(map(symbols.elements, operands)) if operands and val(node).is_floating_point() else math.inf
    # An adapter's second product only undoes the narrowing of its first.
    source = operand = operands_of(node)[-2]
    while is_tensor(source) and (viewed(source) or op_name(source.target) in CASTS):
        source = source.all_input_nodes[0]
    if source.target in MATMULS and symbols.elements(node) < MIN_WIDENING * symbols.elements(operands_of(source)[-2]):
        return math.inf
    return symbols.elements(operand)


def _grow(graph: Dependencies, seed: fx.Node, visited: set[fx.Node]) -> Region | Obstacle | None:
    symbols = graph.symbols
    narrow = int(max(_input_elements(seed, symbols), symbols.elements(seed) * MOST_NARROW_SHARE))
    outcome, wide = _along_every_axis(graph, seed, narrow)
    # A smaller seed has other narrow values, so it may well succeed where this one has failed.
    visited.update(node for node in wide if symbols.elements(node) == symbols.elements(seed))
    if isinstance(outcome, Region) and seed.target in MATMULS and (source := _broadcast_into(seed, symbols)):
        wider, _ = _along_every_axis(graph, seed, symbols.elements(source))
        return wider if isinstance(wider, Region) else outcome
    returned = max(map(symbols.elements, graph.returned), default=0)
    is_one_loop = isinstance(outcome, Region) and len(outcome.loops) == 1
    if not is_one_loop and not graph.backward and returned < narrow:
        # A graph that holds its own backward, as vmap(grad) does, has no narrow edge but its inputs and its results.
        whole, _ = _along_every_axis(graph, seed, returned)
        is_stuck = isinstance(whole, Obstacle) and not all(map(can_decompose, whole.nodes))
        return outcome if is_stuck and isinstance(outcome, Region) else whole or outcome
    return outcome


def _broadcast_into(product: fx.Node, symbols: Symbols) -> fx.Node | None:
    """The far smaller value that a product's input is made from, as where each frame meets each label."""
    source = operand = operands_of(product)[-2]
    while (is_pointwise(source) or viewed(source)) and operands_of(source):
        source = max(operands_of(source), key=symbols.elements)
        if MIN_WIDENING * symbols.elements(source) <= symbols.elements(operand):
            return source
    return None


def _along_every_axis(graph: Dependencies, seed: fx.Node, narrow: int) -> tuple[Region | Obstacle | None, set[fx.Node]]:
    """The region with every axis along which it can be cut, outermost first; and the wide values that were met."""
    shape = shape_of(seed)
    dims = [len(shape) - 2] if seed.target in MATMULS else [dim for dim, size in enumerate(shape[:-1]) if size != 1]
    pending = [Rows(dim, shape[dim]) for dim in reversed(dims)]
    regions, obstacle, wide = [], None, set()
    while pending:
        growth = Growth(graph, seed, pending.pop(), narrow)
        outcome = growth.region()
        wide |= growth.wide
        pending.extend(reversed(growth.shorter_axes))
        if isinstance(outcome, Region):
            regions.append(outcome)
        elif outcome and (not obstacle or obstacle.reason == MIXES_ROWS):  # any other reason may have a cure
            obstacle = outcome
    if not regions:
        return obstacle, wide
    longest = max(regions, key=lambda region: (-len(region.loops), graph.symbols.planned(region.axes[0].length)))
    alike = [region.axes[0] for region in regions if replace(region, axes=longest.axes) == longest]
    return replace(longest, axes=tuple(alike)), wide
