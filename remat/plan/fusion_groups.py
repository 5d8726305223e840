"""Groups a plan's steps into epochs. The compiler may fuse freely inside an epoch, and never across two.

An epoch holds everything that it reads and makes at once, so steps join one for as long as that stays under the peak:
barriers go only where the plan needs them.
"""

from remat.plan.check import Playback
from remat.plan.graph import Action, Fusion, Graph, Plan


def assign_fusion_groups(graph: Graph, plan: Plan, playback: Playback) -> list[int]:
    """The epoch of each step."""
    born, died = [0] * len(plan.schedule), [0] * len(plan.schedule)
    for instance in playback.instances:
        born[instance.birth] += instance.bytes
        died[instance.death] += instance.bytes
    epochs: list[int] = []
    epoch, live, footprint = 0, 0, None
    made: set[int] = set()
    for time, (action, subject) in enumerate(plan.schedule):
        op = graph.ops[subject] if action in (Action.RUN, Action.RERUN) else None
        if op is None or op.fusion is Fusion.OPAQUE:
            epoch, footprint = epoch + 1, None
        else:
            added = born[time] + op.spill_bytes + op.workspace
            if footprint is None or footprint + added > plan.peak_bytes or subject in made:
                epoch, footprint, made = epoch + 1, live, set()
            footprint += added
            made.add(subject)
        epochs.append(epoch)
        live += born[time] - died[time]
    return epochs
