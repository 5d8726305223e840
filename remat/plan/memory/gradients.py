"""Some gradients leave the backward early. This module says which are then freed, and which leave together.

A gradient is *handed over* to autograd after the last read of it and of its parameter, which a hook may update. It is
*released* if its memory is free from then on.
"""

from collections.abc import Container, Set
from dataclasses import replace
from enum import Enum, auto

from remat.plan.check import Playback, check
from remat.plan.graph import Action, Graph, Plan
from remat.plan.search.timeline import replanned_for

# A *segment* is a group of gradients that leave together. Each costs an autograd node in every step, so small gradients
# wait for each other where the peak allows.
MOST_SEGMENTS = 32
SMALLEST_SEGMENT = 2**20  # A segment of fewer bytes waits for more gradients, if the peak allows.


class GradientUse(Enum):
    """The things that autograd can do with a parameter's gradient."""

    KEPT = auto()  # The gradient became the parameter's new `.grad`.
    ADDED = auto()  # The gradient was added to the parameter's `.grad`.
    CONSUMED = auto()  # A hook took `.grad` away again.
    # Autograd held the gradient until another part of the step had given its share, or for `autograd.grad` to return.
    BUFFERED = auto()


def is_released(uses: Set[GradientUse], accumulated_are_set_aside: bool) -> bool:
    """Return whether a gradient is freed once it is handed over, given every use that has been seen of it.

    A gradient that is added to `.grad` is kept instead after each `zero_grad`, so it is released only if there is room
    set aside for that.
    """
    is_added = accumulated_are_set_aside and GradientUse.ADDED in uses and GradientUse.BUFFERED not in uses
    return is_added or uses == {GradientUse.CONSUMED}


def releasing(graph: Graph, parameters: Container[int], plan: Plan | None = None) -> Graph:
    """Return the graph with these parameters' gradients released, except any that `plan` offloads until the end."""
    offloaded = {value for action, value in plan.schedule if action is Action.LOAD} if plan else ()
    released = {
        index
        for index, value in enumerate(graph.values)
        if value.parameters and index not in offloaded and all(p in parameters for p in value.parameters)
    }
    if not released:
        return graph
    values, ops = list(graph.values), list(graph.ops)
    for index in released:
        values[index] = replace(values[index], released=True, offloadable=False)
        for user in graph.users[index]:
            ops[user] = replace(ops[user], overwrites=tuple(value for value in ops[user].overwrites if value != index))
    # The last op reads the gradients that leave at the end, so it no longer reads those that are released.
    inputs = tuple(value for value in ops[-1].inputs if value not in released)
    ops[-1] = replace(ops[-1], inputs=inputs, reads=(0,) * len(inputs))
    return replace(graph, values=tuple(values), ops=tuple(ops))


def most_waiting(graph: Graph) -> int:
    """Return a bound on the bytes of the gradients that wait for the rest of their segment at any one time."""
    total = sum(value.bytes for value in graph.values if value.parameters)
    return min(total, max(total // MOST_SEGMENTS + 1, SMALLEST_SEGMENT))


def segments_of(graph: Graph, plan: Plan, playback: Playback, within_peak: bool) -> list[list[int]]:
    """Return the groups of gradients that are handed over together, in order. Any others leave at the end.

    With `within_peak`, waiting raises neither the plan's peak nor the one that it would have with every gradient
    released, so the same code serves whatever autograd does with them. `playback` is updated for the waiting.
    """
    freest = releasing(graph, range(len(graph.values)), plan)
    earliest = check(freest, replanned_for(freest, plan))
    gradients = [i for i in earliest.instances if i.value is not None and freest.values[i.value].released]
    gradients.sort(key=lambda instance: instance.death)
    large_enough = max(sum(instance.bytes for instance in gradients) / MOST_SEGMENTS, SMALLEST_SEGMENT)
    profiles = [(p.memory, max(p.memory[p.backward_start :])) for p in (earliest, playback) if within_peak]
    planned = {instance.value: instance for instance in playback.instances}
    segments: list[list[int]] = []
    waiting: list[int] = []
    for gradient, until in zip(gradients, [*(later.death for later in gradients[1:]), len(plan.schedule) - 1]):
        assert gradient.value is not None
        waiting.append(gradient.value)
        size, times = sum(graph.values[value].bytes for value in waiting), slice(gradient.death + 1, until + 1)
        if until > gradient.death and (
            size >= large_enough or any(max(memory[times]) + size > peak for memory, peak in profiles)
        ):
            segments.append(waiting)
            waiting = []
        for value in waiting:
            planned[value].death = max(planned[value].death, until)
    return segments
