"""Splits a schedule into fusion groups. The compiler may fuse freely inside a group, and a barrier separates two.

A fused group may have all that it reads and makes live at once, so instructions join one for as long as that stays
within the plan's peak: barriers go only where the plan needs them.
"""

from remat.plan.check import Playback
from remat.plan.graph import Action, Fusion, Graph, Plan


def assign_fusion_groups(graph: Graph, plan: Plan, playback: Playback) -> list[int]:
    """The number of each instruction's group."""
    born, died = [0] * len(plan.schedule), [0] * len(plan.schedule)
    for instance in playback.instances:
        born[instance.birth] += instance.bytes
        died[instance.death] += instance.bytes
    groups: list[int] = []
    group, live, footprint = 0, 0, None
    members: set[int] = set()  # two runs of one op must not share a group, where they could be merged
    for time, (action, subject) in enumerate(plan.schedule):
        op = graph.ops[subject] if action in (Action.RUN, Action.RERUN) else None
        if op is None or op.fusion is Fusion.OPAQUE:
            group, footprint = group + 1, None
        else:
            added = born[time] + op.spill_bytes + op.workspace
            if footprint is None or footprint + added > plan.peak_bytes or subject in members:
                group, footprint, members = group + 1, live, set()
            footprint += added
            members.add(subject)
        groups.append(group)
        live += born[time] - died[time]
    return groups
