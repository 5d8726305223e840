from dataclasses import replace

import pytest

from remat.plan.check import InvalidPlanError, check
from remat.plan.graph import Action, Instruction, Override, Plan
from tests.plan.graphs import chain


def plan_of(graph, text, peak):
    """Return the plan for a text such as "f0 f1 | d1 +f0 d0", where "|" ends the forward and "+" runs an op again."""
    number = {op.name: index for index, op in enumerate(graph.ops)}
    schedule = [
        Instruction(Action.BEGIN_BACKWARD, 0)
        if word == "|"
        else Instruction(Action.RERUN if "+" in word else Action.RUN, number[word.strip("+")])
        for word in text.split()
    ]
    return Plan(tuple(schedule), peak, 0, 0, 0, 0, 0)


def test_memory_is_counted_at_each_instruction():
    graph = chain(3)
    assert check(graph, plan_of(graph, "f0 f1 f2 | d2 d1 +f0 d0", 12)).memory == [4, 8, 8, 8, 12, 12, 8, 12]


@pytest.mark.parametrize(
    ("first", "text", "fault"),
    [
        ({}, "f1 f0 | d1 d0", "read before it is made"),
        ({}, "f0 f1 d1 | d0", "wrong pass"),
        ({}, "f0 f1 | d1", "never computed"),
        ({}, "f0 f0 f1 | d1 d0", "runs twice"),
        ({"ban": "it is random"}, "f0 f1 | d1 +f0 d0", "it is random"),
        ({"state_bytes": 16}, "f0 f1 | d1 +f0 d0", "without its generator state"),
        ({"volatile": True}, "f0 f1 | d1 d0", "may have changed"),
        ({"override": Override.RECOMPUTE}, "f0 f1 | d1 d0", "against the user's override"),
    ],
)
def test_an_unsafe_plan_is_rejected(first, text, fault):
    graph = chain(2, **first)
    with pytest.raises(InvalidPlanError, match=fault):
        check(graph, plan_of(graph, text, 12))


def test_a_plan_that_misstates_its_peak_is_rejected():
    graph = chain(2)
    with pytest.raises(InvalidPlanError, match="its peak is 12, not 11"):
        check(graph, replace(plan_of(graph, "f0 f1 | d1 d0", 12), forward_peak_bytes=11))
