"""What takes a compiled graph from one phase to the next."""

from dataclasses import replace
from enum import Enum, auto

from remat.step.graph import CompiledGraph
from remat.step.records import Phase


class Trigger(Enum):
    KEPT = auto()  # a review left the graph's plan as it is
    REJECTED = auto()  # the policy wants another plan
    NEW_JOB = auto()  # another model runs it, or the device holds more or less, or its gradients have other fates


# A graph starts in the phase that `policy.decide` gives it. In a phase that is not listed, a trigger changes nothing.
TRANSITIONS = {
    Trigger.KEPT: {Phase.INITIAL: Phase.SETTLED, Phase.PROVISIONAL: Phase.SETTLED},
    Trigger.REJECTED: dict.fromkeys(Phase, Phase.STALE),
    Trigger.NEW_JOB: dict.fromkeys([Phase.INITIAL, Phase.SETTLED, Phase.LOWEST], Phase.PROVISIONAL),
}


def advance(graph: CompiledGraph, trigger: Trigger) -> None:
    """The one place where a graph's phase changes."""
    old = graph.record
    if trigger is Trigger.KEPT:
        graph.on_kept()
    if (phase := TRANSITIONS[trigger].get(old.phase, old.phase)) is not old.phase:
        replans = 0 if trigger is Trigger.NEW_JOB else old.replans
        graph.record = replace(old, phase=phase, previous_phase=old.phase, replans=replans)
        if phase is Phase.STALE:
            graph.on_stale()
