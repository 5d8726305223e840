"""Makes a backward that runs op by op into a generator, which yields each segment's gradients when they may leave."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from remat.passes.fx.clean import results
from remat.passes.fx.nodes import is_getitem, readers, storage_root
from remat.plan.memory.gradients import Segment


def yield_gradients(backward: fx.GraphModule, segments: Sequence[Segment]) -> Callable[[list[str]], list[str]]:
    """FX has no node for `yield`, so this adds stand-ins, and returns the edit that replaces their code."""
    graph, output = backward.graph, backward.graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    gradients: list[Any] = list(results(graph))
    order = {node: index for index, node in enumerate(graph.nodes) if node is not output}
    last, lines = inputs[-1], {}

    def place_next(node: fx.Node) -> None:
        nonlocal last
        if node is not last.next:
            last.append(node)
        order[node], last = order[last], node

    def move_up(view: fx.Node) -> None:
        """The views that the backward returns, and the sizes that they take, are made at its end."""
        if order[view] > order[last]:
            for source in view.all_input_nodes:
                move_up(source)
            place_next(view)

    for positions, parameters in segments:
        roots = [storage_root(gradients[position]) for position in positions]
        reads = [reader for root in (*roots, *map(inputs.__getitem__, parameters)) for reader in readers(root)]
        last = max([last, *roots, *filter(order.__contains__, reads)], key=order.__getitem__)
        while is_getitem(last.next):  # a tuple keeps all its parts alive until it has been unpacked
            last = last.next
        for position in positions:
            move_up(gradients[position])
        place_next(handed := graph.call_function(dict, ([(position, gradients[position]) for position in positions],)))
        place_next(stand_in := graph.call_function(id, (handed,)))
        lines[stand_in.name] = f"yield {handed.name}"
        for position in positions:
            gradients[position] = None
    output.args = (tuple(gradients),)
    return lambda body: [lines.get(line.partition(" ")[0], line) for line in body]
