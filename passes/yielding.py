"""Makes a backward that runs op by op into a generator, which yields each segment's gradients when they may leave."""

from collections.abc import Callable, Sequence

from torch import fx

from remat.passes.clean import results
from remat.passes.nodes import is_getitem, readers, storage_root
from remat.plan.gradients import Segment


def yield_gradients(backward: fx.GraphModule, segments: Sequence[Segment]) -> Callable[[list[str]], list[str]]:
    """FX has no node for `yield`, so this adds stand-ins, and returns the edit that replaces their code."""
    graph, output = backward.graph, backward.graph.output_node()
    inputs, gradients = graph.find_nodes(op="placeholder"), list(results(graph))
    order = {node: index for index, node in enumerate(graph.nodes)}
    last, lines = inputs[-1], {}
    for positions, parameters in segments:
        roots = [storage_root(gradients[position]) for position in positions]
        reads = (reader for root in (*roots, *map(inputs.__getitem__, parameters)) for reader in readers(root))
        due = max(
            [*roots, *(reader for reader in reads if reader is not output and reader in order)], key=order.__getitem__
        )
        while is_getitem(due.next):  # a tuple keeps all its parts alive until it has been unpacked
            due = due.next
        last = max(last, due, key=order.__getitem__)
        following = last.next
        for position in positions:
            _move_before(following, gradients[position], order, order[last])
        with graph.inserting_before(following):
            handed = graph.call_function(dict, ([(position, gradients[position]) for position in positions],))
            stand_in = graph.call_function(id, (handed,))
        order[stand_in], last, lines[stand_in.name] = order[last], stand_in, f"yield {handed.name}"
        for position in positions:
            gradients[position] = None
    output.args = (tuple(gradients),)
    return lambda body: [lines.get(line.partition(" ")[0], line) for line in body]


def _move_before(place: fx.Node, view: fx.Node, order: dict[fx.Node, int], index: int) -> None:
    """The views that the backward returns, and the sizes that they take, are made at its end."""
    if order[view] > index:
        for source in view.all_input_nodes:
            _move_before(place, source, order, index)
        place.prepend(view)
        order[view] = index
