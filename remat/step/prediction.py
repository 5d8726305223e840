"""Predicts the calls that a step has yet to make, and the conditions that they will run under."""

from collections.abc import Sequence

from remat.compiler.lowered import Conditions
from remat.step.graph import CompiledGraph, PlannedCall, Values
from remat.step.history import KnownStep
from remat.step.models import Expected, size_at
from remat.step.observe.frame import Scope
from remat.step.observe.gradients import GradientHistory


class Predictor:
    """Describes the calls that are to come, from a remembered step and from what became of its gradients."""

    def __init__(self, gradients: GradientHistory) -> None:
        self.gradients = gradients

    def expected(
        self, graph: CompiledGraph, values: Values, shares_plan: bool, known: KnownStep | None, number: int
    ) -> Expected:
        """Return a call with the conditions that earlier calls suggest it will run under."""
        released = graph.positions(self.gradients.released_in(graph.frame.key)) if graph.has_backward else frozenset()
        retained = number in known.retained if known else graph.history.retains and graph.has_backward
        absent = frozenset() if graph.history.uses_all_outputs else graph.program.likely_unused
        is_whole = graph.frame.scope is Scope.WHOLE or not graph.has_backward
        is_alone = len(known.latest) == 1 if known else is_whole and not number
        return Expected(
            graph, values, shares_plan, Conditions(graph.sizes(values), released, retained, absent, is_alone)
        )

    def as_in(self, known: KnownStep, calls: Sequence[PlannedCall], start: int = 0) -> list[Expected]:
        """Return the calls of a remembered step from number `start` on, without their plans."""
        return [self.expected(c.graph, c.values, c.shares_plan, known, n) for n, c in enumerate(calls) if n >= start]

    def following(self, known: KnownStep, number: int, call: Expected) -> list[Expected]:
        """Predict the calls that follow `call`. Where its sizes have changed, equal sizes of theirs change too."""
        before = known.latest[number]
        if (call.graph, call.values) == (before.graph, before.values):
            return self.as_in(known, known.latest, number + 1)
        changes = dict(zip(before.values, call.values)) if call.graph is before.graph else {}
        found = []
        for later, old in enumerate(known.latest[number + 1 :], number + 1):
            if (old.graph, old.values) == (before.graph, before.values):
                found.append(self.expected(call.graph, call.values, old.shares_plan, known, later))
            else:
                values = tuple(changes.get(value, value) for value in old.values)
                each = self.expected(old.graph, values, old.shares_plan, known, later)
                if values == old.values:
                    each = each._replace(growth=size_at(call.graph, call.conditions) / max(before.size, 1))
                found.append(each)
        return found
