"""This module finds the regions of a joint graph, starting from its largest values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import fx

from remat.adapter.ops import op_name
from remat.passes.analysis.drift import CASTS
from remat.passes.fx.nodes import computes, is_getitem, is_tensor, storage_root, val, viewed
from remat.passes.fx.shapes import Symbols, shape_of
from remat.passes.tiling.attention import attention_region
from remat.passes.tiling.decompose import can_decompose
from remat.passes.tiling.dependencies import Dependencies
from remat.passes.tiling.growth import MIN_INNER_BYTES, MIN_WIDENING, MIXES_ROWS, NO_RULE, Growth, has_no_rule
from remat.passes.tiling.regions import Obstacle, Region
from remat.passes.tiling.rows import Rows
from remat.passes.tiling.rules import (
    CONVOLUTION,
    EMBEDDING,
    FROM_NOTHING,
    GATHERS,
    GROUPED,
    MATMULS,
    RESHAPES,
    RESIZES,
    SAMPLERS,
    aten,
    feature_dim,
    is_pointwise,
    operands_of,
    rule_of,
)

# A value is still wide at more than this share of the seed's result, which may be split in two or three, as a fused
# gate and up projection is.
MOST_NARROW_SHARE = 1 / 4
# A region is grown again at most this often, each time as far as a smaller value that it is made from.
MOST_SOURCES = 3


@dataclass
class Found:
    """The result of a search for regions. They share no node, and can all be tiled at once."""

    regions: list[Region] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)
    limits: list[Obstacle] = field(default_factory=list)  # These keep a region from being larger than it is.
    whole_bytes: int = 0  # The values that are computed outside the regions take this many bytes in all.

    def is_better_than(self, other: "Found") -> bool:
        return (self.whole_bytes, len(self.obstacles)) < (other.whole_bytes, len(other.obstacles))


def find_regions(graph: Dependencies) -> Found:
    symbols, found = graph.symbols, Found()
    inputs = {node: _input_elements(node, symbols) for node in graph.nodes}
    seeds = [node for node, elements in inputs.items() if 0 < MIN_WIDENING * elements <= symbols.elements(node)]
    visited: set[fx.Node] = set()
    taken: set[fx.Node] = set()
    delayed: set[fx.Node] = set()

    def add(outcome: Region | Obstacle | None) -> None:
        if isinstance(outcome, Obstacle):
            # A weight's gradient may be larger than what it is made from, and yet has to exist.
            if outcome.seed not in graph.backward or all(node.op != "output" for node in outcome.nodes):
                found.obstacles.append(outcome)
        elif outcome:
            moves = {node for loop in outcome.loops for node in loop.delayed}
            # Two loops that each wait for the other could not be put in any order.
            if outcome.members.isdisjoint(taken) and outcome.members.isdisjoint(delayed) and moves.isdisjoint(taken):
                found.regions.append(outcome)
                found.obstacles += outcome.obstacles
                taken.update(outcome.members)
                delayed.update(moves)
                visited.update(outcome.remade)

    for seed in sorted(seeds, key=lambda node: (node in graph.backward, -symbols.elements(node), -inputs[node])):
        if seed not in visited and seed not in taken:
            add(_grow(graph, seed, visited, found.limits))
    for node in graph.nodes:
        add(attention_region(graph, node))
    found.regions.sort(key=lambda region: graph.position[region.seed])
    taken.update(*(region.remade for region in found.regions))
    found.whole_bytes = sum(symbols.bytes(node) for node in graph.nodes if node not in taken and computes(node))
    return found


def unexplained(graph: Dependencies, found: Found) -> list[Obstacle]:
    """Return an obstacle for the forward's largest untiled value, unless one of its size already has an obstacle."""
    tiled = set[fx.Node]().union(*(region.members - region.whole | region.remade for region in found.regions))
    whole = (node for node in graph.nodes if computes(node) and node not in tiled and node not in graph.backward)
    largest = max(whole, key=graph.symbols.bytes, default=None)
    explained = max((graph.symbols.bytes(obstacle.seed) for obstacle in found.obstacles), default=0)
    if largest is None or graph.symbols.bytes(largest) < max(explained + 1, MIN_INNER_BYTES):
        return []
    if largest in map(storage_root, graph.returned):
        return [Obstacle(largest, (graph.nodes[-1],), "returns it")]
    reason = (
        NO_RULE if has_no_rule(largest) else "does not lie between much smaller values, where tiles could start and end"
    )
    return [Obstacle(largest, (largest,), reason)]


def _input_of(node: fx.Node, symbols: Symbols) -> fx.Node:
    """Return the operand that the op's result is made from, as opposed to a weight or an index."""
    operands = operands_of(node)
    if node.target in (GROUPED, CONVOLUTION, EMBEDDING, *GATHERS, *SAMPLERS):
        return operands[0]
    return operands[-2] if node.target in MATMULS else max(operands, key=symbols.elements)


def _input_elements(node: fx.Node, symbols: Symbols) -> float:
    """Return the size of what an op makes its result from, or infinity if it could be no seed."""
    if len(shape_of(node)) < 2 or not is_tensor(node) or not all(map(symbols.can_compute, shape_of(node))):
        return math.inf
    if symbols.elements(node) * torch.float64.itemsize < MIN_INNER_BYTES or not val(node).is_floating_point():
        return math.inf
    operands = operands_of(node)
    # Apart from a resize, an op of one operand, or one that joins several, only copies what is there.
    is_copy = (len(operands) < 2 and node.target not in RESIZES) or node.target in (
        aten.cat.default,
        aten.stack.default,
    )
    if is_copy or not rule_of(node):
        return math.inf
    if is_pointwise(node):
        return max(min(symbols.elements(each), symbols.elements(storage_root(each))) for each in operands)
    source = operand = _input_of(node, symbols)
    while is_tensor(source) and (viewed(source) or op_name(source.target) in CASTS):
        source = source.all_input_nodes[0]
    # An adapter's second product only undoes the narrowing of its first.
    is_adapter = node.target in MATMULS and source.target in MATMULS
    if is_adapter and symbols.elements(node) < MIN_WIDENING * symbols.elements(operands_of(source)[-2]):
        return math.inf
    return symbols.elements(operand)


def _grow(
    graph: Dependencies, seed: fx.Node, visited: set[fx.Node], limits: list[Obstacle]
) -> Region | Obstacle | None:
    symbols, given = graph.symbols, int(_input_elements(seed, graph.symbols))
    narrow = int(max(given, symbols.elements(seed) * MOST_NARROW_SHARE))
    outcome, wide = _along_every_axis(graph, seed, narrow)
    # A smaller seed has other narrow values, so it may well succeed where this one has failed.
    visited.update(node for node in wide if symbols.elements(node) == symbols.elements(seed))
    has_parts = any(is_getitem(node) or symbols.elements(node) <= narrow for node in wide)
    if given < narrow and not isinstance(outcome, Region) and has_parts:
        # The parts of a split, and slices, are wide too, however many there are.
        parted, _ = _along_every_axis(graph, seed, given)
        outcome = parted if isinstance(parted, Region) else outcome
    first = outcome
    for elements in islice(_sources(seed, symbols), MOST_SOURCES) if isinstance(first, Region) else ():
        assert isinstance(outcome, Region)
        larger, _ = _along_every_axis(graph, seed, elements)
        if isinstance(larger, Obstacle):
            limits.append(larger)
        elif larger and larger.least_bytes(symbols) < outcome.least_bytes(symbols):
            outcome = larger
    if outcome is not first:
        return outcome
    returned = max(map(symbols.elements, graph.returned), default=0)
    is_one_loop = isinstance(outcome, Region) and len(outcome.loops) == 1
    if not is_one_loop and not graph.backward and returned < narrow:
        # A graph that holds its own backward, as vmap(grad) does, has no narrow edge but its inputs and its results.
        whole, _ = _along_every_axis(graph, seed, returned)
        is_stuck = isinstance(whole, Obstacle) and not all(map(can_decompose, whole.nodes))
        return outcome if is_stuck and isinstance(outcome, Region) else whole or outcome
    return outcome


def _sources(seed: fx.Node, symbols: Symbols) -> Iterator[int]:
    """Yield the sizes of the ever smaller values that the seed's input is made from, back to a matrix product."""
    source = _input_of(seed, symbols)
    elements = int(_input_elements(seed, symbols))
    while source.target not in (*MATMULS, GROUPED) and (source.target in RESHAPES or rule_of(source)):
        if not operands_of(source) or (source.target in FROM_NOTHING and not viewed(source)):
            return
        source = _input_of(source, symbols)
        if MIN_WIDENING * symbols.elements(source) <= elements:
            yield (elements := symbols.elements(source))


def _along_every_axis(graph: Dependencies, seed: fx.Node, narrow: int) -> tuple[Region | Obstacle | None, set[fx.Node]]:
    """Return the seed's region with every axis along which it can be cut, and the wide values that were met.

    The outermost axis comes first. If there is no region, an obstacle or None takes its place.
    """
    shape, symbols = shape_of(seed), graph.symbols
    dims = [dim for dim, size in enumerate(shape) if size != 1 and dim != feature_dim(seed)]
    if seed.target in MATMULS:
        # A cut along the rows leaves the second factor whole, and a broadcast product has a large copy of that.
        is_large = seed.target is aten.bmm.default and symbols.elements(operands_of(seed)[1]) > narrow
        dims = [0, 1] if is_large else [len(shape) - 2]
    pending = [(Rows(dim, shape[dim]), False) for dim in reversed(dims)]
    regions, obstacles, wide = [], [], set()
    while pending:
        rows, overlaps = pending.pop()
        growth = Growth(graph, seed, rows, narrow, overlaps)
        outcome = growth.region()
        wide |= growth.wide
        pending += [(shorter, overlaps) for shorter in reversed(growth.shorter_axes)]
        pending += [(rows, True)] * growth.needs_halos
        if isinstance(outcome, Region):
            regions.append(outcome)
        elif outcome:
            obstacles.append(outcome)
    if not regions:  # An op that mixes the rows has no cure, so any other obstacle is preferred.
        return next(
            (each for each in obstacles if each.reason != MIXES_ROWS), obstacles[-1] if obstacles else None
        ), wide
    plain = [region for region in regions if not region.axes[0].overlaps]
    best = min(regions, key=lambda region: region.least_bytes(symbols))
    if not plain:
        return best, wide
    longest = max(plain, key=lambda region: (-len(region.loops), symbols.planned(region.axes[0].length)))
    alike = [region.axes[0] for region in plain if replace(region, axes=longest.axes) == longest]
    longest = replace(longest, axes=tuple(alike))
    # Halos are computed twice, and a shorter axis allows fewer tiles, so either has to save much more.
    is_far_lower = MIN_WIDENING * best.least_bytes(symbols) <= longest.least_bytes(symbols)
    return best if is_far_lower else longest, wide
