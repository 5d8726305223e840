"""The time that the host takes to launch a plan's kernels. A GPU waits for it if that is longer than its own."""

from remat.plan.cost.devices import Device
from remat.plan.graph import Action, Graph, Plan

# These were measured on one core of an AMD EPYC (Zen 4), with a driver that does nothing.
LAUNCH_SECONDS = 43e-6
CALL_SECONDS = 1.4e-3  # A call of a graph also checks its guards, and goes through autograd.


def launches_of(graph: Graph, plan: Plan) -> int:
    ops = (graph.ops[index] for action, index in plan.schedule if action in (Action.RUN, Action.RERUN))
    return sum(sum(work.runs for work in op.body) if op.body else 1 for op in ops)


def host_seconds(graph: Graph, plan: Plan, device: Device) -> float:
    """Return the host's time for one call of a plan. It is 0 on a CPU, where each op's own time includes it."""
    return CALL_SECONDS + LAUNCH_SECONDS * launches_of(graph, plan) if device.type == "cuda" else 0.0
