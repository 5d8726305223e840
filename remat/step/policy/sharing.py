"""Which of a step's graphs are free to take another plan, and at what sizes."""

from dataclasses import replace

from remat.plan.graph import Kind
from remat.plan.select import Part, StepCandidates
from remat.step.records import GraphRecord, Phase, StepRecord

SAME_SIZES = 1.02  # a graph that is compiled again can differ this much from its predecessor through rounding alone


def candidates_of(step: StepRecord) -> StepCandidates:
    """For the step as it ran, with every graph free."""
    return StepCandidates(step.stages, {number: _part(graph) for number, graph in enumerate(step.graphs)})


def replaced_by(new: GraphRecord, step: StepRecord) -> list[int]:
    """The graphs whose calls will go to `new`. One with symbolic sizes takes all the calls of its frame."""
    of_frame = [number for number, graph in enumerate(step.graphs) if graph.frame.key == new.frame.key]
    same = [number for number in of_frame if _is_same_graph(step.graphs[number], new)]
    return same if same and not new.range.sizes else of_frame


def with_history(new: GraphRecord, step: StepRecord) -> GraphRecord:
    """`new`, with what was learned from the graphs that it replaces."""
    for old in (step.graphs[number] for number in replaced_by(new, step)):
        if _is_same_graph(old, new):
            new = replace(new, audits={**old.audits, **new.audits})
        if old.phase is Phase.STALE:
            new = replace(new, replans=max(new.replans, old.replans + 1))
    return new


def candidates_with(new: GraphRecord, step: StepRecord, frozen: bool = False) -> tuple[StepCandidates, int]:
    """For the step as it is about to run, while `new` compiles in the middle of its forward. Also `new`'s number."""
    replaced = replaced_by(new, step)
    number, largest = replaced[0], max((step.graphs[old] for old in replaced), key=_size)
    growth = _size(new) / _size(largest)
    # Smaller inputs pass the other graphs' guards, so those keep their plans and their peaks. The exception is a
    # step that went stale to get narrower ranges of sizes: all its graphs are about to shrink.
    growth = growth if growth > 1 or (largest.phase is Phase.STALE and largest.range.bounds) else 1
    same = [old for old in map(step.graphs.__getitem__, replaced) if _is_same_graph(old, new)]
    most_held = min((_most_held(old) for old in same if old.phase is Phase.STALE), default=float("inf"))
    parts = {}
    for other, graph in enumerate(step.graphs):
        if other == number:
            parts[other] = replace(_part(new, frozen), most_held=most_held)
        elif other < number:  # it has already been called in this forward
            parts[other] = _part(graph.successor or graph, frozen=True)
        elif other not in replaced:
            parts[other] = _later_part(graph, growth)
    stages = [replace(stage, graph=number) if stage.graph in replaced else stage for stage in step.stages]
    return StepCandidates([stage.grown(growth) for stage in stages], parts), number


def _later_part(graph: GraphRecord, growth: float) -> Part:
    """A graph that has yet to be called. Its inputs are taken to grow as those of the graph being compiled did."""
    stale = graph.phase is Phase.STALE
    narrowing = stale and graph.range.bounds and growth != 1  # it is about to get another range of sizes
    if growth > SAME_SIZES or narrowing:  # it has to be compiled again, so it is free to take any plan
        return replace(_part(graph), growth=growth, most_held=float("inf"))
    return replace(_part(graph, frozen=not stale), growth=max(growth, 1))


def _part(graph: GraphRecord, frozen: bool = False) -> Part:
    kept = (v.bytes for v in graph.choice.variant.graph.values if v.kind is Kind.GRADIENT and not v.released)
    gradients = min(sum(kept), graph.frame.trained_bytes)
    choice = graph.choice if frozen else None
    return Part(graph.range.candidates, graph.audits, choice, _most_held(graph), gradient_bytes=gradients)


def _most_held(graph: GraphRecord) -> float:
    """A plan that one step relies on may only shrink for another, or two steps could undo each other for ever."""
    return graph.choice.plan.held_bytes if graph.phase_of_plan in (Phase.SETTLED, Phase.LOWEST) else float("inf")


def _size(graph: GraphRecord) -> int:
    return max(graph.range.candidates.baseline.forward_peak_bytes, 1)


def _is_same_graph(*pair: GraphRecord) -> bool:
    """By shapes, not by peaks: those differ if only one of the two had the memory to measure every workspace."""
    first, second = ([(v.shape, v.dtype) for v in graph.range.candidates.untiled.graph.values] for graph in pair)
    return first == second
