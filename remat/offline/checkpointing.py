"""Predicts what a checkpoint around each block would reach, by remat's model of memory and time. This needs no torch.

It plans the step's own graphs, untiled. A block saves only what it takes and returns, and its backward makes the rest
once. Blocks are found from their ops' module paths, which a graph file has too.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from remat.plan.candidates import Choice, Variant
from remat.plan.graph import Graph, Kind
from remat.plan.search.tasks import Tasks
from remat.plan.search.timeline import Timeline
from remat.plan.step import Choices, StepModel

ModulePath = tuple[str, ...]


def checkpointed(model: StepModel) -> Choices | None:
    """Return the plan that checkpointing amounts to for each call, or None if the step has no blocks."""
    numbers = [model.stages[index].graph for index in model.calls]
    graphs = {number: part.candidates.untiled.graph for number, part in model.parts.items()}
    blocks = {number: _block_of_each_op(graph, numbers.count(number)) for number, graph in graphs.items()}
    if not any(blocks.values()):
        return None
    choices = {number: _choice(graph, blocks[number]) for number, graph in graphs.items()}
    return {index: choices[number] for index, number in zip(model.calls, numbers) if number is not None}


def _block_of_each_op(graph: Graph, calls: int) -> dict[int, ModulePath]:
    """Return the path of each forward op's block, by the op's index. Ops that are in no block are left out."""
    paths = {n: tuple(op.module.split(".")) for n, op in enumerate(graph.ops[: graph.boundary]) if op.module}
    blocks = set(_blocks_among(set(paths.values()), ()))
    # A block that was compiled by itself has an index in the path that all its ops share, or else no path at all.
    shared = [level[0] for level in zip(*paths.values()) if len(set(level)) == 1]
    if calls > 1 and (not blocks or any(map(str.isdigit, shared))):
        return dict.fromkeys(range(graph.boundary), ())
    return {n: path[:size] for n, path in paths.items() for size in range(len(path) + 1) if path[:size] in blocks}


def _blocks_among(paths: Collection[ModulePath], parent: ModulePath) -> Iterator[ModulePath]:
    """Yield the outermost numbered modules that are made of others, where there are several."""
    children: dict[ModulePath, list[ModulePath]] = defaultdict(list)
    for path in paths:
        if len(path) > len(parent) + 1:
            children[path[: len(parent) + 1]].append(path)
    numbered = [child for child in children if child[-1][-1:].isdigit()]
    for child, inside in children.items():
        inner = [] if child[-1].isdigit() and len(numbered) > 1 else list(_blocks_among(inside, child))
        yield from inner or [child] * (child in numbered and len(numbered) > 1)


def _choice(graph: Graph, blocks: Mapping[int, ModulePath]) -> Choice:
    """Return the plan that recomputes the inside of each block.

    A checkpoint knows nothing of remat's overrides, and does not copy an input that may be edited later.
    """
    values = (replace(v, override=None, volatile=False) if v.override or v.volatile else v for v in graph.values)
    graph = replace(graph, values=tuple(values))

    def is_inside_a_block(value: int) -> bool:
        block = blocks.get(graph.producer.get(value, -1))
        readers = (blocks.get(user) for user in graph.users[value] if user < graph.boundary)
        return block is not None and graph.values[value].kind is not Kind.OUTPUT and {*readers} <= {block}

    tasks = Tasks(graph)
    saved = {value for value in range(len(graph.values)) if not is_inside_a_block(value) or graph.why_kept(value)}
    return Choice(Variant(graph), Timeline(tasks, tasks.just_in_time(saved)).plan())
